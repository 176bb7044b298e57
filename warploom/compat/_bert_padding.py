"""FlashAttention-2's `bert_padding`: between padded batches and packed ones."""

import torch
from torch import Tensor

from warploom.core.checks import check_count, check_tensor
from warploom.reference import padding
from warploom.reference.offsets import complete_cumsum

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def unpad_input(
    hidden_states: Tensor,
    attention_mask: Tensor,
    unused_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Returns the rows, their indices, `cu_seqlens`, the longest length and each sequence's used length."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    rows, indices, cu_seqlens, longest = padding.unpad_input(hidden_states, kept)
    return rows, indices, cu_seqlens, int(longest), (attention_mask != 0).sum(-1).int()


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of the sequences in that row of the batch, and then zeros."""
    lengths = attention_mask_in_length
    check_tensor("hidden_states", hidden_states)
    check_tensor("attention_mask_in_length", lengths, hidden_states, "hidden_states")
    if lengths.ndim != 2 or lengths.shape != hidden_states.shape[:2] or lengths.is_floating_point():
        raise ValueError(
            f"attention_mask_in_length must be integers of shape {tuple(hidden_states.shape[:2])}, "
            f"not {lengths.dtype} of {tuple(lengths.shape)}"
        )
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    rows, indices, *_ = padding.unpad_input(hidden_states, kept)
    listed = lengths[lengths != 0].int()
    return rows, indices, complete_cumsum(listed), int(listed.max()) if len(listed) else 0


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return padding.pad_input(hidden_states, indices, batch, seqlen)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    check_tensor("input", input)
    check_tensor("indices", indices, input, "input")
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen rows, and all of them. Both have a gradient."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    check_tensor("indices", indices)
    return padding.pad_input(values, indices.long(), 1, check_count("first_axis_dim", first_axis_dim))[0]
