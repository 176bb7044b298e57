"""The keywords that reach an attention function and that it does not apply.

A model passes on all of its own keywords, so most are harmless. A test holds these lists against the
installed transformers.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from warploom.integrations.transformers.notices import warn

HINTS = frozenset({"max_length_q", "max_length_k"})
# The model has used these before it calls attention, or uses them afterwards.
FOR_OTHER_LAYERS = frozenset(
    """
    cache past_key_values use_cache return_dict output_hidden_states output_router_logits logits_to_keep
    labels shift_labels num_items_in_batch seq_idx input_ids inputs_embeds position_embeddings
    token_type_ids mm_token_type_ids block_sequence_ids encoder_hidden_states encoder_attention_mask
    """.split()  # noqa: SIM905
)
# Attention functions elsewhere apply these.
REFUSED = frozenset(
    """
    alibi alibi_slopes attn_bias attn_mask bias head_mask layer_head_mask score_mod mask_mod block_mask
    block_table page_table softmax_scale window_size learnable_sink
    """.split()  # noqa: SIM905
)


def check_others(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Refuse what would change the result. Warn of a tensor or a function that might."""
    for name, value in keywords.items():
        if value is None or name in HINTS or name in FOR_OTHER_LAYERS:
            continue
        layer = type(module)
        if name in REFUSED or _eager_takes(layer.__module__, name):
            raise NotImplementedError(
                f"{layer.__name__} gives its attention `{name}`, which warploom does not apply: "
                'use attn_implementation="eager"'
            )
        if isinstance(value, Tensor) or callable(value):
            warn(f"warploom does not know the keyword `{name}` of {layer.__name__}, and attends without it")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _eager_takes(source: str, name: str) -> bool:
    """A model's file defines what its attention means, in a function of this name."""
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    return callable(eager) and name in inspect.signature(eager).parameters
