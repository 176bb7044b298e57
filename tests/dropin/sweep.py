"""Builds any causal language model of transformers tiny, and compares it with its own eager attention."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.dropin.models import tokens
from warploom.integrations.transformers.rehearsal.recorder import recording

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
REFUSES_LEFT_PADDING = {"minimax_m3_vl_text"}
LENGTH, MOST_WEIGHTS = 20, 20_000_000
# The first pattern that matches a field's whole name gives its value. Windows and top-k lists are shorter
# than the input, so that a model whose attention ignored them would be wrong.
_SIZES = {
    r"(.*_)?vocab_size.*": 64,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|embedding_size|embed_dim|word_embed_proj_dim": 64,
    r"adapter_(in|out)(_dim|put_size)": 64,
    r"(num_)?(hidden_|decoder_|encoder_)?layers|n_layers?": 4,
    r"indexer_kv_heads": 1,
    r"index(er)?_(n|num)_heads": 2,
    r"(.*_)?(num_)?(key_value|kv)_heads": 4,
    r"(.*_)?(attention|num|n|query|key|value)_heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_dim|kv_channels|d_head": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|d_inner|n_inner|dim_ff": 32,
    r".*_rank|hidden_size_per_layer_input": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|n_shared_experts|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size|.*window_size|index_topk|indexer_budget": 8,
    r"index_block_size|indexer_compress_ratio": 4,
    r"index_topk_blocks|o_groups": 2,
    r"mamba_d_state|(ssm_)?state_size|mamba_chunk_size|chunk_size": 8,
    r"initializer_range|init_std": 0.15,  # so that the attention is far from uniform
    r"pad_token_id": 0,
    r"(bos|eos|decoder_start)_token_id": 1,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_GEMMA4 = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# What the patterns cannot guess, and features that a default configuration leaves out.
CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3], **_MAMBA},
    "blt": {"num_hidden_layers": 4, "encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "dots3_note_text": {"per_layer_config": {1: {"num_key_value_heads": 4}}},
    "dots3_note_vision_encoder": {"per_layer_config": {}},
    "gemma3n_text": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, **_MAMBA},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 2, 3],
        "index_pool_size": 16,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"qk_dim_factor": 1.0, "num_heads": 4},
    "xlm": {"mask_token_id": 4, "pad_index": 0},
    "zamba": {**_HYBRID, "attention_head_dim": 32},
    "zamba2": {**_HYBRID, "n_mamba_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config_class):
    default, sizes = vars(config_class()), {}
    for name in (field.name for field in dataclasses.fields(config_class)):
        value = default.get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            sizes[name] = {"model_type": value.model_type, **_shrunk(type(value))}
        elif name == "is_decoder":
            sizes[name] = True
        elif name == "layer_types" and value and len(set(value)) > 1:
            sizes[name] = (list(dict.fromkeys(value)) * 4)[:4]
        elif type(value) in (int, float) and value > 0:
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
            sizes |= {} if size is None else {name: size}
    if "num_key_value_heads" in sizes and default["num_key_value_heads"] != default.get(
        "num_attention_heads"
    ):
        sizes["num_key_value_heads"] = 2
    return sizes | CHANGES.get(config_class.model_type, {})


def build(family, implementation, dtype=torch.float32):
    sizes = _shrunk(CONFIG_MAPPING[family])

    def make():
        torch.manual_seed(0)
        config = CONFIG_MAPPING[family](**copy.deepcopy(sizes))
        return AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=dtype)

    if implementation == "eager":
        with torch.device("meta"):
            if (count := make().num_parameters()) > MOST_WEIGHTS:
                raise MemoryError(f"it still has {count} weights")
    return make().eval()


def _mask(left=0, right=0):
    mask = torch.ones(2, LENGTH, dtype=torch.long)
    mask[1, :left] = mask[1, LENGTH - right :] = 0
    return mask


def _forward(model, mask=None):
    logits = model(input_ids=tokens(2, LENGTH), attention_mask=mask, use_cache=False).logits
    return logits if mask is None else logits[mask.bool()]


def _decoding(model, mask):
    """The prompt's last logits, and those of one step on its cache. Both runs are made to pick token 5."""
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    options |= {"prefix_allowed_tokens_fn": lambda *_: [5], "forced_eos_token_id": None, "use_cache": True}
    return torch.stack(model.generate(input_ids=tokens(2, LENGTH), attention_mask=mask, **options).logits)


CALLS = {
    "plain": _forward,
    "padded on the left": lambda model: _forward(model, _mask(left=6)),
    "padded on the right": lambda model: _forward(model, _mask(right=6)),
    "decoding": lambda model: _decoding(model, _mask()),
    "decoding, padded": lambda model: _decoding(model, _mask(left=6)),
}


def routes(family):
    """The records of a bf16 model's calls: in training, and in `generate`."""
    model = build(family, "warploom", torch.bfloat16)
    with recording() as training:
        for mask in None, _mask(left=6), _mask(right=6):
            if mask is None or mask[1, 0] or family not in REFUSES_LEFT_PADDING:
                _forward(model.train(), mask)
    with recording() as generating:
        for mask in [_mask()] if family in REFUSES_LEFT_PADDING else [_mask(), _mask(left=6)]:
            _decoding(model.eval(), mask)
    return training.records, generating.records
