"""`apply_rotary_emb` of FlashAttention-2's `layers.rotary`, in PyTorch ops."""

from torch import Tensor

from warploom.core.checks import check_count, check_flag, check_hint, check_lengths, check_shape, check_tensor
from warploom.core.new_rows import check_rotary
from warploom.reference.append import locate_tokens, rotate

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the leading dims of x by each row's position, which starts at `seqlen_offsets`."""
    check_tensor("x", x)
    check_tensor("cos", cos, x, "x")
    check_hint("max_seqlen", max_seqlen)
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x must be (batch, length, heads, dim), or packed with cu_seqlens, not {tuple(x.shape)}"
        )
    batch, lengths = check_lengths("x", x, cu_seqlens, None)
    rotary, tokens = check_rotary(x, x, batch, cos, sin, interleaved, None), locate_tokens(x, lengths, batch)
    assert rotary is not None
    first: int | Tensor
    if isinstance(seqlen_offsets, Tensor):
        check_shape("seqlen_offsets", seqlen_offsets, (batch,))
        first = seqlen_offsets[tokens.sequence]
    else:
        first = check_count("seqlen_offsets", seqlen_offsets)
        if x.ndim == 4 and first + x.shape[1] > len(cos):
            raise ValueError(f"cos has {len(cos)} positions, but x reaches position {first + x.shape[1] - 1}")
    rotated = rotate(x, rotary, (first + tokens.offset) * tokens.used)
    return x.copy_(rotated) if check_flag("inplace", inplace) else rotated


apply_rotary_emb_func = apply_rotary_emb
