"""The stand-in for a mask is eager attention's matrix to any model that slices, joins or edits it."""

import copy
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, StaticCache, masking_utils

import warploom
from tests.dropin.inputs import normal
from tests.dropin.models import DOCUMENTS, assert_logits, left_padded, positions_of, tiny, tokens, using
from warploom.integrations.transformers.attention import attention
from warploom.integrations.transformers.mask_tensor import MaskTensor
from warploom.integrations.transformers.rehearsal.recorder import recording
from warploom.interface import notices

pytestmark = pytest.mark.filterwarnings("ignore:warploom takes")

MAKERS = "causal sliding_window_causal chunked_causal bidirectional bidirectional_sliding_window".split()  # noqa: SIM905
Q, K, V = normal(*[(2, 2, 20, 8)] * 3)


@cache
def configuration():
    return tiny("mistral", attention_chunk_size=4).config


def masks(maker="causal", situation="padded"):
    """Ours, and eager attention's."""
    for name in "warploom", "eager":
        config, states, queries = copy.copy(configuration()), None, 20
        config._attn_implementation = name
        if "cache" in situation:
            states = StaticCache(config, max_cache_len=32) if "static" in situation else DynamicCache()
            states.update(K[:, :, :17], V[:, :, :17], 0)
            queries = 3
        packed = situation == "packed"
        yield getattr(masking_utils, f"create_{maker}_mask")(
            config,
            torch.zeros(2, queries, 1, dtype=torch.float64),
            None if packed else left_padded(),
            cache=states,
            **({"position_ids": positions_of(DOCUMENTS)} if packed else {}),
        )


@pytest.mark.parametrize(
    ("maker", "situation"),
    [(maker, situation) for maker in MAKERS for situation in ("padded", "packed")]
    + [(maker, situation) for maker in MAKERS[:3] for situation in ("cache", "static cache")],
)
def test_the_matrix_is_eager_attentions(maker, situation):
    ours, eager = masks(maker, situation)
    assert isinstance(ours, MaskTensor)
    assert (ours.shape, ours.dtype, ours.device) == (eager.shape, eager.dtype, eager.device)
    assert torch.equal(ours.band.matrix(), eager)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[:, :, -3:, :],
        lambda x: x[..., 2:, :][:, :, 4:],
        lambda x: x[:, 0, :5, ::2],
        lambda x: x[1:],
        lambda x: x[..., :7],
        lambda x: torch.cat([x, x.new_zeros(2, 1, 20, 3)], dim=-1),
        lambda x: torch.stack(tensors=(x, x)),
        lambda x: pad(x, (1, 0)),
        lambda x: torch.ones(20) + x,
        lambda x: torch.ones(2, 1, 20, 20).masked_fill(x.bool(), 2),
        lambda x: 1 - x / 2,
        lambda x: x == 0,
        lambda x: x.to(torch.bool),
        lambda x: x.expand(-1, 3, -1, -1).mT,
        lambda x: x.mT,
        lambda x: list(x)[1],
        lambda x: x.half(),
        lambda x: x.to(torch.float16)[:, :, 3:].to(torch.float64),
        lambda x: x[:, :, 3:].to(torch.float32),
        lambda x: torch.as_tensor(x),
        lambda x: torch.as_tensor(x, dtype=torch.float32),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: copy.deepcopy(x),
    ],
)
def test_any_use_gives_what_it_gives_under_eager_attention(use):
    assert torch.equal(*map(use, masks()))


def hide_by_assignment(mask):
    mask[..., 7] = torch.finfo(mask.dtype).min


def hide_through_a_view(mask):
    mask[:, :, 9:][..., 7].fill_(torch.finfo(mask.dtype).min)


def favour_in_place(mask):
    mask += torch.arange(20)


def replace_the_data(mask):
    mask.data = mask.data + torch.arange(20)


EDITS = {
    "assignment": hide_by_assignment,
    "view": hide_through_a_view,
    "in place": favour_in_place,
    "data": lambda mask: favour_in_place(mask.data),
    "new data": replace_the_data,
    "a view's data": lambda mask: favour_in_place(mask[:, :, 9:].data),
    "detached": lambda mask: favour_in_place(mask.detach()),
    "numpy": lambda mask: mask.numpy()[..., 7].fill(-1e30),
    "shallow copy": lambda mask: favour_in_place(copy.copy(mask)),
    "deep copy": lambda mask: favour_in_place(copy.deepcopy(mask)),
    "as_tensor": lambda mask: favour_in_place(torch.as_tensor(mask)),
    "if it is a tensor": lambda mask: torch.is_tensor(mask) and favour_in_place(mask),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_an_edit_in_place_reaches_the_attention(edit, mode):
    with mode():
        results = []
        for mask in masks():
            EDITS[edit](mask)
            results.append(attention(torch.nn.Module(), Q, K, V, mask)[0][left_padded().bool()])
    torch.testing.assert_close(*results)


def test_what_hooks_and_generate_do_to_a_mask_builds_no_matrix():
    mask, _ = masks()
    assert hasattr(mask, "masked_fill")
    assert not hasattr(mask, "items")
    kept = mask.to("cpu", non_blocking=True).contiguous()[:, :, 0:, :20][:, :, -2:]
    assert (type(kept), kept.size(), kept.dim(), len(kept)) == (MaskTensor, (2, 1, 2, 20), 4, 2)
    assert mask.to("meta").device.type == "meta"
    assert mask.to(torch.bfloat16).band.dense is None
    assert (torch.is_floating_point(mask), mask.requires_grad, mask.numel()) == (True, False, 800)
    assert mask.band.dense is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_builds_no_matrix(reentrant):
    gradients = []
    for mask in (both := list(masks())):
        q = Q.clone().requires_grad_()
        out, _ = checkpoint(attention, torch.nn.Module(), q, K, V, mask, use_reentrant=reentrant)
        out[left_padded().bool()].sum().backward()
        gradients.append(q.grad)
    torch.testing.assert_close(*gradients)
    assert both[0].band.dense is None


@torch.no_grad()
def test_a_compiled_model_takes_a_mask_that_was_made_outside():
    """As `generate` does with a static cache."""
    model, ids, kept = tiny("llama", num_hidden_layers=1), tokens(2, 20), left_padded().bool()
    mask = masking_utils.create_causal_mask(model.config, torch.zeros(2, 20, 1), kept, cache=None)
    ours = torch.compile(model, backend="eager", fullgraph=True)(ids, mask, use_cache=False).logits
    assert mask.band.dense is None
    assert_logits(ours[kept], using("eager", model)(ids, kept).logits[kept])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_a_mask_that_leaves_out_the_cache_means_what_it_does_to_eager_attention(family, static):
    model, ids, logits = tiny(family, sliding_window=16), tokens(2, 12), []
    for name in "warploom", "eager":
        states = StaticCache(model.config, max_cache_len=16) if static else DynamicCache()
        using(name, model)(ids[:, :8], cache=states)
        logits.append(model(ids[:, 8:], torch.ones(2, 4), cache=states).logits)
    assert_logits(*logits)


@pytest.mark.parametrize("rows", [DOCUMENTS, [(1, 1, 1, 17)] * 2])
@pytest.mark.parametrize(
    ("inputs", "differs"),
    [
        ({}, True),
        ({"use_cache": False, "attention_mask": torch.ones(2, 20)}, True),
        ({"use_cache": False}, False),
    ],
)
@torch.no_grad()
def test_positions_warn_once_where_eager_attention_reads_them_otherwise(
    rows, inputs, differs, monkeypatch, recwarn
):
    monkeypatch.setattr(notices, "_warned", set())
    model = tiny("llama")
    ours, _, eager = (
        using(name, model)(tokens(2, 20), position_ids=positions_of(rows), **inputs).logits
        for name in ("warploom", "warploom", "eager")
    )
    assert torch.allclose(ours, eager, atol=1e-4) != differs
    assert sum("position_ids return" in str(each.message) for each in recwarn) == differs


def test_reading_the_matrix_warns_and_leaves_the_band_in_force():
    mask, _ = masks()
    with pytest.warns(RuntimeWarning, match="reads its mask as a matrix"):
        mask.sum()
    with recording() as recorder:
        attention(torch.nn.Module(), Q, K, V, mask, _backend=recorder)
    assert [each.problem.extras for each in recorder.records] == [None]


@pytest.mark.parametrize("kept", [0, 1, 7])
@pytest.mark.parametrize("case", ["padded", "packed"])
@torch.no_grad()
def test_gemma4_keeps_the_last_rows_of_its_mask(case, kept, monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())
    model, ids = tiny("gemma4_text"), tokens(2, 20)
    inputs = (
        {"attention_mask": left_padded()} if case == "padded" else {"position_ids": positions_of(DOCUMENTS)}
    )
    ours = model(ids, logits_to_keep=kept, **inputs).logits[:, -14:]
    assert notices._warned <= {"position_ids"}
    # Without a cache, eager attention parts the documents too.
    eager = using("eager", model)(ids, use_cache=False, **inputs).logits
    assert_logits(ours, eager[:, -ours.shape[1] :])


@pytest.mark.wide
@torch.no_grad()
def test_gemma4s_sliced_mask_reaches_the_kernels():
    sizes = {"head_dim": 64, "global_head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, ids = tiny("gemma4_text", initializer_range=0.02, **sizes).bfloat16(), tokens(2, 20)
    with warploom.emulate("sm90") as device:
        ours = model(ids, left_padded(), logits_to_keep=3).logits.float()
    assert sum(launch.mma_flops > 0 for launch in device.launches) == 4
    eager = using("eager", model)(ids, left_padded(), logits_to_keep=3).logits.float()
    assert (ours - eager).norm() < 0.05 * eager.norm()
