"""Which call each kind of mask becomes, what it costs the host, and that every way gives eager's result."""

import copy
import random
import re
import sys
from functools import cache

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, DynamicCache, StaticCache, masking_utils

import warploom
from tests.dropin import models, sweep
from tests.dropin.inputs import assert_within, normal
from tests.dropin.models import DOCUMENTS, assert_logits, left_padded, positions_of, tiny, tokens, using
from tests.tracing import Trace, ints
from warploom.core.signature import signature_of
from warploom.integrations.transformers.attention import attention
from warploom.integrations.transformers.backend import Backend
from warploom.integrations.transformers.rehearsal.recorder import recording

pytestmark = pytest.mark.filterwarnings("error:warploom takes", "error:the model reads its mask")

IMAGES = torch.tensor([[0, 0] + [1] * 8 + [0, 0] + [1] * 3 + [0] * 5, [0] * 9 + [1] * 8 + [0] * 3])
PADDINGS = {
    "none": lambda: None,
    "ones": lambda: torch.ones(2, 20, dtype=torch.long),
    "left": left_padded,
    "right": lambda: left_padded().flip(1),
    "both": lambda: left_padded() * (torch.arange(20) < 18),
    "holes": lambda: left_padded() * (torch.arange(20) % 7 != 3),
}


def extras(records):
    assert records
    assert not [each.reason for each in records if each.reason and "float32" not in each.reason]
    return {flag for each in records for flag in signature_of(each.problem).extras}


class Limited(Backend):
    def __init__(self, reads, has_kernels):
        self.reads, self.has_kernels = reads, has_kernels

    def may_read(self):
        return self.reads

    def lack(self, q, *flags):
        return None if self.has_kernels else "this test says so"

    def fall_back(self, layer, reason, q):
        assert not self.has_kernels


@cache
def configuration():
    return tiny("mistral", attention_chunk_size=4).config


def drawn_masks(draw):
    """Ours and eager attention's, with the queries, the keys and the padding."""
    maker = draw.choice(
        ["causal", "sliding_window_causal", "chunked_causal", "bidirectional"] * 2 + ["encoder"]
    )
    maker = maker.replace("encoder", "bidirectional_sliding_window")
    padding, options = PADDINGS[draw.choice(list(PADDINGS))](), {}
    kind = draw.choice([None, "dynamic", "static"]) if "causal" in maker else None
    queries = draw.choice([1, 3, 20]) if kind else 20
    if kind is None and padding is None and draw.random() < 0.7:
        options["position_ids"] = positions_of(DOCUMENTS)
    if maker in ("causal", "sliding_window_causal") and draw.random() < 0.4:
        spans = draw.choice([IMAGES - 1, torch.where(IMAGES > 0, torch.arange(20) // 11, -1)])
        spans = torch.nn.functional.pad(spans, (0, 12), value=-1)
        if draw.random() < 0.5:
            options["block_sequence_ids"] = spans
        else:
            options["or_mask_function"] = masking_utils.blockwise_overlay(spans)
            options["and_mask_function"] = masking_utils.sliding_window_overlay(4)
    made = []
    for name in "warploom", "eager":
        config, states = copy.copy(configuration()), None
        config._attn_implementation = name
        if kind:
            plain = copy.copy(config)
            plain.sliding_window = plain.attention_chunk_size = None
            states = StaticCache(plain, max_cache_len=32) if kind == "static" else DynamicCache()
            states.update(*[torch.zeros(2, 1, 20 - queries, 1)] * 2, 0)
        embeddings = torch.zeros(2, queries, 1, dtype=torch.float64)
        create = getattr(masking_utils, f"create_{maker}_mask")
        made.append(create(config, embeddings, padding, cache=states, **options))
    return *made, queries, 32 if kind == "static" else 20, padding


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.wide) for each in range(1, 12))])
def test_every_way_gives_eager_attentions_result(seed):
    draw = random.Random(seed)
    for _ in range(150):
        ours, eager, queries, keys, padding = drawn_masks(draw)
        q, k, v, bias = normal((2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8), (1, 4, queries, keys))
        bias, trains = draw.choice([None, None, bias]), draw.random() < 0.3
        operands = [x.requires_grad_(trains) for x in (q, k, v, bias) if x is not None]
        backend = Limited(draw.random() < 0.7, draw.random() < 0.7)
        out, _ = attention(torch.nn.Module(), q, k, v, ours, position_bias=bias, _backend=backend)
        logits = q @ k.repeat_interleave(2, 1).mT * 8**-0.5 + sum(x for x in (bias, eager) if x is not None)
        expected = (logits.softmax(-1) @ v.repeat_interleave(2, 1)).transpose(1, 2)
        rows = slice(None) if padding is None else padding[:, -queries:].bool()
        torch.testing.assert_close(out[rows], expected[rows])
        if trains:
            gradients = (torch.autograd.grad(x[rows].square().sum(), operands) for x in (out, expected))
            torch.testing.assert_close(*gradients)
        assert ours.band.dense is None


@pytest.mark.parametrize("groups", [1, 2, 3, 6])
@pytest.mark.parametrize("sink_shape", [(6,), (2, 6, 5, 1)], ids=["head's sink", "query's sink"])
def test_lists_go_to_the_kernels_as_lists(groups, sink_shape):
    q, k, v, bias, sinks = normal((2, 6, 5, 8), (2, 2, 9, 8), (2, 2, 9, 8), (1, 6, 5, 9), sink_shape)
    lists = tokens(2, groups, 5, 4) % 11 - 1  # with repeats, and beyond both ends
    with recording() as recorder:
        options = {"indices": lists, "position_bias": bias, "sinks": sinks, "_backend": recorder}
        out, _ = attention(torch.nn.Module(), q, k, v, None, **options)
    assert [signature_of(each.problem).extras for each in recorder.records] == [("bias", "indices")] * groups
    seen = (lists[..., None] == torch.arange(9)).any(-2).repeat_interleave(6 // groups, 1)
    logits = (q @ k.repeat_interleave(3, 1).mT * 8**-0.5 + bias).masked_fill(~seen, -torch.inf)
    sinks = sinks[:, None, None].expand(2, 6, 5, 1) if sinks.ndim == 1 else sinks
    expected = torch.cat([logits, sinks], -1).softmax(-1)[..., :9] @ v.repeat_interleave(3, 1)
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("dim", "weight", "flags"),
    [(8, 0.0, {"cells", "bias"}), (264, 0.0, {"cells"}), (264, 1.0, {"cells", "bias"})],
)
def test_at_large_heads_an_additive_mask_that_only_hides_is_no_bias(dim, weight, flags):
    q, k = normal((1, 2, 5, dim), (1, 1, 5, dim))
    mask = torch.full((5, 5), -torch.inf).triu(1).double().fill_diagonal_(weight)[None, None]
    with recording() as recorder:
        out, _ = attention(torch.nn.Module(), q, k, k, mask, _backend=recorder)
    ((_, problem, *_),) = recorder.records
    assert set(signature_of(problem).extras) - {"tied"} == flags
    assert problem.v is problem.k
    torch.testing.assert_close(out, ((q @ k.mT * dim**-0.5 + mask).softmax(-1) @ k).transpose(1, 2))


def gemma3(**changes):
    torch.manual_seed(0)
    text = (
        models.SIZES | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]} | changes
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="warploom").eval()


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize(
    ("types", "flags"), [(IMAGES, {"ranges"}), (IMAGES * 0, set())], ids=["images", "text"]
)
@torch.no_grad()
def test_image_spans_are_ranges(types, flags, padding):
    with recording() as recorder:
        models.same_as_eager(gemma3(), PADDINGS[padding](), token_type_ids=types)
    assert extras(recorder.records) == flags


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["ones", "left"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "gemma3"])
@torch.no_grad()
def test_generate_decodes_from_the_cache_where_it_lies(family, padding, kind):
    model, mask = gemma3() if family == "gemma3" else tiny(family), PADDINGS[padding]()
    images = {"token_type_ids": IMAGES} if family == "gemma3" else {}
    given, function = [], attention

    with recording() as recorder:

        def noting(layer, q, k, v, *arguments, **options):
            given.append((k.data_ptr(), v.data_ptr()))
            return function(layer, q, k, v, *arguments, **options, _backend=recorder)

        transformers.AttentionInterface.register("warploom", noting)
        models.generated(model, mask, cache_implementation=kind, **images)
    problems = [each.problem for each in recorder.records]
    assert [(each.k.data_ptr(), each.v.data_ptr()) for each in problems[2:]] == given[2:]
    assert [signature_of(each).decodes for each in problems[2:]] == ["all"] * 10


class Waits(TorchFunctionMode):
    """Counts what would make the host wait for a GPU, in the adapter's own lines."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        names = "tolist", "item", "nonzero", "__bool__", "__int__", "__index__"
        is_ours = "integrations/transformers" in sys._getframe(1).f_code.co_filename
        self.count += is_ours and function.__name__ in names
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(
    ("inputs", "count"),
    [
        ({}, 1),
        ({"attention_mask": left_padded()}, 1),
        ({"position_ids": positions_of(DOCUMENTS), "use_cache": False}, 1),
        ({"cu_seq_lens_q": ints(0, 7, 20, 40), "cu_seq_lens_k": ints(0, 7, 20, 40)}, 0),
    ],
    ids=["plain", "padded", "packed", "offsets"],
)
@pytest.mark.parametrize(("family", "masks"), [("llama", 1), ("gemma2", 2)])
@torch.no_grad()
def test_a_forward_waits_at_most_once_for_each_kind_of_mask(family, masks, inputs, count):
    model = tiny(family, num_hidden_layers=4)
    with Waits() as waits:
        model(tokens(2, 20), **inputs)
    assert waits.count == count * masks


@pytest.mark.parametrize("kind", [DynamicCache, StaticCache])
@pytest.mark.parametrize(("mask", "count"), [(None, 0), (left_padded(), 1)], ids=["plain", "padded"])
@torch.no_grad()
def test_a_decoding_step_waits_only_to_read_its_padding(kind, mask, count):
    model = tiny("llama")
    states = kind(config=model.config, **({"max_cache_len": 32} if kind is StaticCache else {}))
    model(tokens(2, 19), cache=states)
    with Waits() as waits:
        model(tokens(2, 1), mask, cache=states)
    assert waits.count == count


@torch.no_grad()
def test_a_padded_prompt_on_a_static_cache_waits_at_most_twice():
    model = tiny("llama")
    with Waits() as waits:
        model(tokens(2, 20), left_padded(), cache=StaticCache(config=model.config, max_cache_len=32))
    assert 1 <= waits.count <= 2


def tower(width=32):
    torch.manual_seed(0)
    sizes = {"depth": 2, "hidden_size": width, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLVisionConfig(
        **sizes, patch_size=2, window_size=8, fullatt_block_indexes=[1], initializer_range=0.2
    )
    made = transformers.Qwen2_5_VisionTransformerPretrainedModel
    patches = normal((104, 24))[0].float(), torch.tensor([[1, 8, 10], [1, 4, 6]])
    return made._from_config(config, attn_implementation="warploom").eval(), patches


@torch.no_grad()
def test_a_vision_tower_makes_one_call_for_all_its_windows():
    model, patches = tower()
    with recording() as recorder:
        ours = model(*patches).last_hidden_state
    assert [each.problem.batch for each in recorder.records] == [8, 2]
    assert_logits(ours, using("eager", model)(*patches).last_hidden_state)


@torch.no_grad()
def test_pixtral_packs_its_images():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PixtralVisionConfig(**sizes, patch_size=2, image_size=8, initializer_range=0.2)
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    images = normal((2, 3, 8, 8))[0].float(), torch.tensor([[8, 8], [4, 6]])
    expected = model(*images).last_hidden_state
    with recording() as recorder:
        assert_logits(using("warploom", model)(*images).last_hidden_state, expected)
    assert extras(recorder.records) == set()


@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize("source", ["t5gemma2", "moonshine_streaming"])
def test_an_encoders_own_window_is_a_band(source, size):
    module = __import__(f"transformers.models.{source}.modeling_{source}", fromlist=["_"])
    window = module.sliding_window_mask_function(
        *((size, False) if source == "t5gemma2" else ((size, size - 4),))
    )
    config, made = copy.copy(configuration()), []
    for config._attn_implementation in "warploom", "eager":
        made.append(
            masking_utils.create_bidirectional_mask(
                config, torch.zeros(2, 9, 1), None, and_mask_function=window
            )
        )
    assert torch.equal(made[0].band.seen(), made[1] == 0)


@pytest.mark.wide
@pytest.mark.parametrize("case", ["images", "holes"])
@torch.no_grad()
def test_nothing_is_quadratic(case):
    length = 4096
    index = torch.arange(length)[None]
    inputs = {"token_type_ids": index // 256 % 2} if case == "images" else {"attention_mask": index % 9 != 4}
    with Trace() as trace:
        gemma3()(tokens(1, length), **inputs)
    assert trace.largest <= length**2 / 8


COMPILED = {
    "plain": ("llama", {}),
    "packed": ("mistral", {"position_ids": positions_of(DOCUMENTS)}),
    "padded window": ("gpt_oss", {"attention_mask": PADDINGS["holes"]()}),
    "chunks": ("llama4_text", {"attention_mask": left_padded()}),
    "images": ("gemma3", {"attention_mask": left_padded(), "token_type_ids": IMAGES}),
    "unpadded images": ("gemma3", {"token_type_ids": IMAGES}),
    "offsets": ("llama", {"cu_seq_lens_q": ints(0, 7, 20, 40), "cu_seq_lens_k": ints(0, 7, 20, 40)}),
    "bias": ("inkling_text", {"attention_mask": left_padded()}),
    "lists": ("deepseek_v32", {}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=() if each == "plain" else pytest.mark.wide) for each in COMPILED]
)
def test_a_model_trains_as_one_graph(case):
    torch._dynamo.reset()
    family, inputs = COMPILED[case]
    model = gemma3() if family == "gemma3" else tiny(family) if family in models.FAMILIES else None
    model = model or sweep.build(family, "warploom")
    if hasattr(model.config, "num_local_experts"):
        model.set_experts_implementation("batched_mm")
    rows = inputs["attention_mask"].bool() if "attention_mask" in inputs else slice(None)
    results, graphs = [], []

    def noting(graph, examples):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    for run in torch.compile(model, fullgraph=True, backend=noting), model:
        logits = run(tokens(2, 20), use_cache=False, **inputs).logits[rows]
        results.append(
            [logits, *torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)]
        )
    assert_within(1e-4, *results)
    assert "nonzero" not in graphs[0]
    assert case == "lists" or not re.search(r"b8\[2, (1, )?20, 20\]", graphs[0]), "it builds a matrix"


@pytest.mark.wide
@pytest.mark.parametrize(("family", "count"), [("llama", 1), ("gemma2", 2)])
@torch.no_grad()
def test_generate_compiles_its_step_as_one_graph(family, count):
    """A sliding cache counts its tokens in Python, so a second graph takes that count as an input."""
    torch._dynamo.reset()
    graphs = []
    config = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda g, _: graphs.append(g) or g)
    config._compile_all_devices = True
    model, options = tiny(family), {"max_new_tokens": 6, "do_sample": False, "attention_mask": left_padded()}
    ours = model.generate(tokens(2, 20), cache_implementation="static", compile_config=config, **options)
    assert len(graphs) == count
    assert torch.equal(ours, using("eager", model).generate(tokens(2, 20), **options))


def _images():
    wide = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    inputs = {"attention_mask": (mask := left_padded()), "token_type_ids": IMAGES}
    return gemma3(**wide), lambda model: model(tokens(2, 20), **inputs).logits[mask.bool()]


def _bias():
    """The encoder alone, since each of T5's three masks has a pair of kernels to compile."""
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=64, d_ff=32, num_layers=2, num_heads=2)
    mask = left_padded().flip(1)
    encoder = transformers.T5EncoderModel(config).eval()
    return encoder, lambda model: model(tokens(2, 20), mask).last_hidden_state[mask.bool()]


def _windows():
    built, (patches, grid) = tower(width=128)
    return built, lambda model: model(patches.bfloat16().to(model.dtype), grid).last_hidden_state


@pytest.mark.wide
@pytest.mark.parametrize(
    ("case", "arch"),
    [(_images, "sm100"), (_bias, "sm90"), (_windows, "sm90")],
    ids=["images", "bias", "windows"],
)
def test_both_passes_on_the_kernels_are_as_exact_as_eager_attention_in_bf16(case, arch):
    built, run = case()

    def results(name, dtype):
        model = using(name, copy.deepcopy(built).bfloat16().to(dtype))
        out = run(model)
        (out.double() * normal(out.shape)[0]).sum().backward()
        return out, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    with warploom.emulate(arch) as device:
        ours = results("warploom", torch.bfloat16)
    assert sum(launch.mma_flops > 0 for launch in device.launches) >= 4
    for one, eager, exact in zip(
        ours, *(results("eager", x) for x in (torch.bfloat16, torch.float32)), strict=True
    ):
        assert (one - exact).norm() < 1.25 * (eager - exact).norm()


@pytest.mark.wide
@torch.no_grad()
def test_the_kernels_read_each_groups_lists_and_heads_in_place():
    q, k, v = (x.bfloat16() for x in normal((2, 4, 20, 64), (2, 2, 20, 64), (2, 2, 20, 64)))
    options = {"attention_mask": None, "indices": tokens(2, 2, 20, 6) % 21 - 1}
    with warploom.emulate("sm90") as device:
        out, _ = attention(torch.nn.Module(), q, k, v, **options)
    assert sum(launch.mma_flops > 0 for launch in device.launches) == 2
    assert_within(
        0.005, [out], [attention(torch.nn.Module(), q.double(), k.double(), v.double(), **options)[0]]
    )


@pytest.mark.wide
@pytest.mark.parametrize("name", ["sdpa", "eager"])
@torch.no_grad()
def test_another_implementation_still_compiles_as_one_graph(name):
    torch._dynamo.reset()
    model, inputs = using(name, tiny("mistral")), {"attention_mask": left_padded(), "use_cache": False}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_logits(compiled(tokens(2, 20), **inputs).logits, model(tokens(2, 20), **inputs).logits)
