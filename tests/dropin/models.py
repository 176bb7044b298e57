"""Tiny random models, and the nine ways to call one in which a careless adapter is silently wrong."""

import torch
import transformers
from transformers import AutoModelForCausalLM, StaticCache

import warploom

warploom.register_with_transformers()

LOGIT_BUDGET = 5e-5
DOCUMENTS = (7, 1, 12), (11, 4, 5)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # so that the attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 5},
    "gpt_oss": {"sliding_window": 5, **_EXPERTS},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 8,
    },
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 32, **_EXPERTS},
}


def tiny(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **changes})
    return AutoModelForCausalLM.from_config(config, attn_implementation="warploom").eval()


def tokens(*shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(0))


def using(implementation, model):
    model.set_attn_implementation(implementation)
    assert model.config._attn_implementation == implementation
    return model


def assert_logits(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < LOGIT_BUDGET


def positions_of(rows):
    return torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in rows])


def left_padded(length=20):
    return (torch.arange(length) >= torch.tensor([[0], [6]])).long()


def same_as_eager(model, mask=None, **inputs):
    ids = tokens(2, 20)
    ours, eager = (
        using(name, model)(ids, attention_mask=mask, **inputs).logits for name in ("warploom", "eager")
    )
    rows = slice(None) if mask is None or mask.ndim == 4 else mask.bool()
    assert_logits(ours[rows], eager[rows])


def packed(model, rows=DOCUMENTS[:1], **inputs):
    """Against each document on its own."""
    ids = tokens(len(rows), 20)
    ours = using("warploom", model)(ids, position_ids=positions_of(rows), **inputs).logits
    using("eager", model)
    alone = [
        model(part[None]).logits[0]
        for row, lengths in zip(ids, rows, strict=True)
        for part in row.split(lengths)
    ]
    assert_logits(ours.flatten(0, 1), torch.cat(alone))


def generated(model, mask, **options):
    options |= {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    ours, eager = (
        using(name, model).generate(tokens(*mask.shape), attention_mask=mask, **options)
        for name in ("warploom", "eager")
    )
    assert torch.equal(ours.sequences, eager.sequences)
    assert_logits(torch.stack(ours.logits), torch.stack(eager.logits))


def static_forward(model):
    ids, cache = tokens(2, 20), StaticCache(model.config, max_cache_len=32)
    parts = [using("warploom", model)(part, cache=cache).logits for part in ids.split((3, 9, 1, 7), dim=1)]
    assert_logits(torch.cat(parts, 1), using("eager", model)(ids).logits)


CASES = {
    "left padding": lambda model: same_as_eager(model, left_padded()),
    "packed, no cache": lambda model: packed(model, use_cache=False),
    "packed, default cache": packed,
    "packed, all-ones mask": lambda model: packed(model, attention_mask=torch.ones(1, 20, dtype=torch.long)),
    "packed, batch 2": lambda model: packed(model, DOCUMENTS, use_cache=False),
    "generate, padded": lambda model: generated(model, left_padded(9)),
    "generate, static, padded": lambda model: generated(model, left_padded(9), cache_implementation="static"),
    "generate, static, one": lambda model: generated(
        model, left_padded(9)[:1], cache_implementation="static"
    ),
    "static forward, no mask": static_forward,
}
