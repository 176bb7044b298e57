"""Attention in PyTorch, on any device: torch's fused kernels where they agree, and tiles elsewhere."""

from warploom.reference.attention.passes import backward, by_sdpa, forward, in_a_fixed_order

__all__ = ["backward", "by_sdpa", "forward", "in_a_fixed_order"]
