"""Every causal language model of transformers matches its eager attention, or is refused by name."""

import pytest
import torch

from tests.dropin import sweep
from warploom.integrations.transformers.rehearsal.recorder import recording

pytestmark = pytest.mark.filterwarnings(
    "error:warploom takes", "ignore:the model reads its mask", "error:warploom does not know"
)

# Any type that is not named here must build, and run every call under eager attention.
UNBUILT = {
    "gemma3n": "needs timm; gemma3n_text is its decoder",
    "gemma4_assistant": "runs only on another model's states",
    "gemma4_unified_assistant": "runs only on another model's states",
    "musicgen": "transformers builds its decoder from the wrong configuration",
    "musicgen_melody": "transformers builds its decoder from the wrong configuration",
}
# transformers looks the name up in a table of these models' own attention classes.
REFUSED_AT_LOADING = {"git", "gpt_neo"}
REFUSED_CALLS = {
    ("minimax_m3_vl_text", "padded on the left"): "block_indices",
    ("minimax_m3_vl_text", "decoding, padded"): "block_indices",
}
# These never call an attention implementation. docs/transformers.md lists them, and those that follow.
OWN_ATTENTION = {
    *("big_bird", "bloom", "cpmant", "gpt_neox_japanese", "megatron-bert", "mpt", "mvp", "openai-gpt"),
    *("prophetnet", "reformer", "rembert", "roformer", "trocr", "xglm", "xlm", "xlnet"),
}
NO_ATTENTION = {"falcon_mamba", "mamba", "mamba2", "rwkv", "xlstm"}
OFF_THE_KERNELS = {"inkling2_text": "float32", "inkling2_loop_text": "float32"}
CALLERS = sorted(set(sweep.TYPES) - UNBUILT.keys() - REFUSED_AT_LOADING - OWN_ATTENTION - NO_ATTENTION)
# One for each way in which a model has gone wrong. The others are wide.
QUICK = {"bloom", "deepseek_v4", "gemma4_text", "inkling2_text", "minimax_m3_vl_text", "recurrent_gemma"}


def test_the_sweep_leaves_out_few_types():
    assert len(set(sweep.TYPES) - UNBUILT.keys() - REFUSED_AT_LOADING) >= 190
    assert set(sweep.TYPES) >= QUICK


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each in QUICK else pytest.mark.wide)
        for each in sweep.TYPES
        if each not in UNBUILT
    ],
)
@torch.no_grad()
def test_a_model_matches_eager_attention_or_is_refused(family):
    if family in REFUSED_AT_LOADING:
        with pytest.raises(KeyError, match="warploom"):
            sweep.build(family, "warploom")
        return
    eager, ours = (sweep.build(family, name) for name in ("eager", "warploom"))
    for name, call in sweep.CALLS.items():
        if cause := REFUSED_CALLS.get((family, name)):
            with pytest.raises(NotImplementedError, match=cause):
                call(ours)
            continue
        with recording() as recorder:
            actual = call(ours)
        assert bool(recorder.records) == (family in CALLERS)
        expected = call(eager)
        assert (actual - expected).norm() < 1e-4 * expected.norm(), name


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each in QUICK else pytest.mark.wide) for each in CALLERS]
)
def test_every_call_in_bf16_goes_to_a_kernel(family):
    for records in sweep.routes(family):
        reasons = {each.reason for each in records} - {None}
        assert records
        assert bool(reasons) == (family in OFF_THE_KERNELS)
        assert all(OFF_THE_KERNELS[family] in reason for reason in reasons)
