"""`attn_implementation="warploom"` against transformers' eager attention."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers import masking_utils

import warploom
from tests.dropin import models
from tests.dropin.inputs import assert_within, run_python
from tests.dropin.models import CASES, DOCUMENTS, assert_logits, positions_of, tiny, tokens, using
from tests.tracing import Trace, ints
from warploom.interface import notices

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOLES = torch.tensor([[1] * 20, [0, 1, 1, 0, 0] + [1] * 12 + [0] * 3])

# A fall to the quadratic path fails any test that does not expect it.
pytestmark = pytest.mark.filterwarnings("error:warploom takes")


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_tiny_models(family, case):
    CASES[case](tiny(family))


@pytest.mark.parametrize("case", [name for name in CASES if "cache" not in name and "ones" not in name])
@torch.no_grad()
def test_chunked_attention(case):
    CASES[case](tiny("llama4_text"))


@pytest.fixture(scope="module")
def smollm():
    options = {"attn_implementation": "warploom", "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, **options)


@pytest.mark.wide
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_smollm(smollm, case):
    """In fp32 this model's own rounding is as large as the budget. In float64, eager's padding gives NaN."""
    CASES[case](smollm.to(torch.float32 if "padd" in case else torch.float64))


@pytest.mark.wide
def test_the_example_generates_through_the_emulated_kernels(arch):
    text, count = run_python("examples/generate.py", "--emulate", arch, "--tokens", 2).splitlines()
    assert text == "The capital of France is Paris."
    assert count == f"60 attention kernels ran on the emulated {arch}"  # 30 layers, twice


def test_a_tiny_model_trains_through_the_kernels_with_sdpas_loss_curve(arch):
    ours = tiny(
        "llama", head_dim=64, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1
    ).train()
    ids = tokens(1, 20)
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions_of(DOCUMENTS[:1]), "use_cache": False}
    curves = []
    for model, place in (using("sdpa", copy.deepcopy(ours)), nullcontext()), (ours, warploom.emulate(arch)):
        # Only q, k and v learn, so the loss falls by the kernels' gradients alone.
        learning = [
            p for name, p in model.named_parameters() if name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")
        ]
        optimizer, losses = torch.optim.SGD(learning, lr=0.1), []
        with place as device:
            for _ in range(8):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(**batch).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        curves.append(torch.tensor(losses))
    assert sum(launch.mma_flops > 0 for launch in device.launches) == 16
    assert curves[0][-1] < 0.8 * curves[0][0]
    torch.testing.assert_close(curves[1], curves[0], rtol=0.005, atol=0)


@pytest.mark.parametrize("mask", [None, models.left_padded()], ids=["packed", "padded"])
def test_gradients_under_checkpointing(mask):
    model, ids = tiny("gpt_oss").train(), tokens(2, 20)
    model.activation_checkpointing_enable()
    inputs = {"position_ids": positions_of(DOCUMENTS)} if mask is None else {"attention_mask": mask}

    def gradients(name):
        logits = using(name, model)(ids, use_cache=False, **inputs).logits
        loss = (logits if mask is None else logits[mask.bool()]).square().mean()
        return torch.autograd.grad(
            loss, [p for name, p in model.named_parameters() if "attn" in name and "bias" not in name]
        )

    assert_within(1e-5, gradients("warploom"), gradients("eager"))


@pytest.mark.parametrize("case", ["padding", "packing", "static cache"])
@torch.no_grad()
def test_nothing_is_quadratic(case):
    model, length = tiny("gemma2"), 4096
    inputs = {
        "padding": {"attention_mask": (torch.arange(length) >= 9)[None]},
        "packing": {"position_ids": positions_of([(96, 4000)]), "use_cache": False},
        "static cache": {"cache": transformers.StaticCache(model.config, max_cache_len=length + 64)},
    }[case]
    with Trace() as trace:
        model(tokens(1, length), **inputs)
    assert trace.largest <= length**2 / 8


@torch.no_grad()
def test_holes_in_the_padding_need_no_matrix():
    models.same_as_eager(tiny("llama"), HOLES)


@torch.no_grad()
def test_a_gap_in_the_positions_starts_no_document():
    models.same_as_eager(tiny("llama"), position_ids=(torch.arange(20) + 7 * (torch.arange(20) > 8))[None])


@pytest.mark.parametrize("padding", [0, 3])
@torch.no_grad()
def test_explicit_lengths_part_documents_that_the_positions_do_not(padding):
    model, ids, cu = tiny("mistral"), tokens(1, 20), ints(0, 8, 20)
    mask = (torch.arange(20) < 20 - padding)[None]
    ours = model(ids, mask, cu_seq_lens_q=cu, cu_seq_lens_k=cu, max_length_q=12, max_length_k=12).logits
    alone = torch.cat([using("eager", model)(part).logits for part in ids.split((8, 12), dim=1)], dim=1)
    assert_logits(ours[mask], alone[mask])


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("case", ["holes in a window", "a matrix"])
@torch.no_grad()
def test_other_masks_are_right(family, case):
    hidden = (tokens(2, 1, 20, 20) > 32) & ~torch.eye(20, dtype=torch.bool)
    models.same_as_eager(tiny(family), hidden * -1e9 if case == "a matrix" else HOLES)


@pytest.mark.parametrize("overlay", ["and_mask_function", "or_mask_function"])
def test_an_overlay_is_never_dropped(overlay):
    def mask(name):
        config, extra = using(name, tiny("llama")).config, {overlay: lambda b, h, i, j: j % 3 == 0}
        return masking_utils.create_causal_mask(config, torch.zeros(2, 9, 1), None, None, **extra)

    assert torch.equal(mask("warploom"), mask("eager"))


def test_the_emulator_refuses_to_return_the_weights(arch):
    with warploom.emulate(arch), pytest.raises(NotImplementedError, match="output_attentions"):
        tiny("llama")(tokens(1, 4), output_attentions=True)


@torch.no_grad()
def test_the_weights_are_returned_when_asked_for():
    model, ids, mask = tiny("gpt_oss"), tokens(2, 20), models.left_padded()
    with pytest.warns(RuntimeWarning, match="output_attentions"):
        ours = model(ids, mask, output_attentions=True).attentions
    eager = using("eager", model)(ids, mask, output_attentions=True).attentions
    assert_within(1e-5, *([x.transpose(1, 2)[mask.bool()] for x in each] for each in (ours, eager)))


@pytest.mark.parametrize("family", ["bert", "modernbert", "bart", "t5"])
@torch.no_grad()
def test_encoders_and_cross_attention(family):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "pad_token_id": 0,
    }
    sizes |= {
        "bert": {"initializer_range": 0.2},
        "modernbert": {"local_attention": 6, "initializer_range": 0.5},
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.2},
        "t5": {"num_decoder_layers": 1},
    }[family]
    mask = models.left_padded().flip(1)
    decoder = {"decoder_input_ids": tokens(2, 7)} if family in ("bart", "t5") else {}

    def states(name):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation=name).eval()
        result = model(input_ids=tokens(2, 20), attention_mask=mask, **decoder).last_hidden_state
        return result if decoder else result[mask.bool()]

    assert_logits(states("warploom"), states("eager"))


@torch.no_grad()
def test_attention_dropout_applies_in_training_only():
    model = tiny("llama", attention_dropout=0.5)
    models.same_as_eager(model)
    expected = using("warploom", model)(tokens(1, 20)).logits
    assert (model.train()(tokens(1, 20)).logits - expected).abs().max() > 0.1
