"""Whatever a model hands its attention function is applied, refused by name, or known to change nothing."""

import ast
import inspect
import math
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.modeling_flash_attention_utils import FlashAttentionKwargs
from transformers.utils import TransformersKwargs

import warploom
from tests.dropin import sweep
from tests.dropin.inputs import normal
from tests.dropin.models import assert_logits, tiny, tokens, using
from tests.tracing import ints
from warploom.integrations.transformers import keywords
from warploom.integrations.transformers.attention import attention

pytestmark = pytest.mark.filterwarnings("ignore:warploom takes")

Q, K, V = normal((2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8))
CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()


def eager_attention_forward(module, query, key, value, attention_mask, decay=None, **kwargs):
    """Stands for the function in the file of a model that transformers does not have."""


class Layer(torch.nn.Module):
    is_causal = True


def attend(mask=None, layer=None, **options):
    return attention(layer or Layer(), Q, K, V, mask, **options)[0]


def naive(seen, sinks=None):
    k, v = (x.repeat_interleave(2, 1) for x in (K, V))
    logits = (Q @ k.mT / math.sqrt(8)).masked_fill(~seen, -math.inf)
    logits = logits if sinks is None else torch.cat([logits, sinks], -1)
    return (logits.softmax(-1)[..., :6] @ v).transpose(1, 2)


def keywords_in(source):
    """Those of its calls of the attention function, and those that its eager attention takes or looks up."""
    assert set(re.findall(r"(\w+)(?:: Callable)? = ALL_ATTENTION_FUNCTIONS", source)) <= {
        "attention_interface"
    }
    for match in re.finditer(r"^(class \w+|def \w*eager\w*)\b.*?(?=^[^\s)]|\Z)", source, re.M | re.S):
        if match[1].startswith("def"):
            signature = ast.parse(match[0]).body[0].args
            yield from (each.arg for each in [*signature.args[5:], *signature.kwonlyargs])
        elif "attention_interface(" in match[0]:
            for node in ast.walk(ast.parse(match[0])):
                if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "attention_interface":
                    yield from (each.arg for each in node.keywords if each.arg)
            for literal in re.findall(r"kwargs = (\{.*?\})", match[0], re.S):
                yield from re.findall(r'"(\w+)":', literal)
        else:
            continue
        yield from re.findall(r'kwargs(?:\[|\.get\(|\.pop\(|\.setdefault\()"(\w+)"', match[0])


def test_every_keyword_in_the_installed_transformers_is_classified():
    found = dict.fromkeys([*TransformersKwargs.__annotations__, *FlashAttentionKwargs.__annotations__], "any")
    models = 0
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "ALL_ATTENTION_FUNCTIONS" in (source := path.read_text(encoding="utf-8")):
            found |= dict.fromkeys(keywords_in(source), path.parent.name)
            models += 1
    assert models > 300
    assert {"block_indices", "cache_position", "deterministic", "s_aux", "sinks"} <= found.keys()
    known = {*inspect.signature(attention).parameters, *keywords.HINTS, *keywords.FOR_OTHER_LAYERS}
    assert not {name: model for name, model in found.items() if name not in known | keywords.REFUSED}


@pytest.mark.parametrize("name", ["alibi", "head_mask", "decay"])
def test_a_keyword_that_would_change_the_result_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"Layer gives its attention `{name}`"):
        attend(**{name: 0.5})
    torch.testing.assert_close(attend(**{name: None}), naive(CAUSAL))


def test_an_unknown_tensor_is_named():
    with pytest.warns(RuntimeWarning, match="`gate` of Layer"):
        attend(gate=Q)


@pytest.mark.parametrize("shape", [(4,), (2, 4, 6, 1)], ids=["for each head", "for each query"])
def test_sinks(shape):
    (sinks,) = normal(shape)
    expected = naive(CAUSAL, sinks[:, None, None].expand(2, 4, 6, 1) if len(shape) == 1 else sinks)
    torch.testing.assert_close(attend(sinks=sinks), expected)


def test_indices_without_a_mask_are_the_keys_that_a_query_sees():
    rows = torch.arange(6)
    indices = torch.stack([rows, rows - 2], -1).clamp(min=-1).expand(2, 6, 2)
    ahead = rows - rows[:, None]
    torch.testing.assert_close(attend(indices=indices), naive((ahead == 0) | (ahead == -2)))


def test_block_indices_are_refused_in_a_packed_batch():
    cu = ints(0, 2, 12)
    with pytest.raises(NotImplementedError, match="block_indices are chosen across the documents"):
        attend(block_indices=torch.zeros(2, 2, 6, 1), cu_seq_lens_q=cu, cu_seq_lens_k=cu)


def test_offsets_part_documents_under_a_matrix_too():
    cu, documents = ints(0, 2, 6, 11, 12), ints(0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3).view(2, 1, 6)
    expected = naive(CAUSAL & (documents[..., None] == documents[:, None]))
    torch.testing.assert_close(attend(CAUSAL[None, None], cu_seq_lens_q=cu, cu_seq_lens_k=cu), expected)


def test_a_layer_in_eval_mode_drops_nothing():
    torch.testing.assert_close(attend(layer=Layer().eval(), dropout=0.5), naive(CAUSAL))


def test_deterministic_reaches_the_kernels(monkeypatch):
    given = []

    def record(*operands, **options):
        given.append(options["deterministic"])
        return warploom.flash_attn_func(*operands, **options)

    monkeypatch.setattr("warploom.integrations.transformers.backend.flash_attn_func", record)
    attend(deterministic=True)
    assert given == [True]


@torch.no_grad()
def test_an_encoder_layer_that_does_not_say_so_is_not_causal():
    from transformers.models.mllama.modeling_mllama import MllamaVisionAttention

    config = transformers.MllamaVisionConfig(hidden_size=32, attention_heads=4)
    layer, states, results = MllamaVisionAttention(config), torch.randn(1, 9, 32), []
    for config._attn_implementation in "warploom", "eager":
        results.append(layer(states)[0])
    assert_logits(*results)


@torch.no_grad()
def test_block_indices_are_refused_where_no_layer_shows_the_padding(monkeypatch):
    monkeypatch.setitem(sweep.CHANGES, "minimax_m3_vl_text", {"layer_types": ["indexed_attention"] * 4})
    with pytest.raises(NotImplementedError, match="block_indices only in a model that has a full_attention"):
        sweep.build("minimax_m3_vl_text", "warploom")(tokens(1, 20))


@pytest.mark.wide
@pytest.mark.filterwarnings("error:warploom")
@torch.no_grad()
def test_a_model_with_a_padding_mask_is_still_one_graph():
    model, ids, mask = tiny("llama", num_hidden_layers=1), tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    ours = compiled(ids, mask, use_cache=False, a_flag_of_the_users=True).logits
    assert_logits(ours, using("eager", model)(ids, mask).logits)
