"""Attention kernels for NVIDIA GPUs in CuTe DSL, with a CPU emulator that runs them."""

# ruff: noqa: E402
from warploom import usage as _usage

__version__ = "0.1.0"

_usage.answer_early(__version__)  # what follows imports torch, which takes seconds

from warploom.core.mask_plan import MaskPlan, plan_mask
from warploom.integrations import sdpa as _sdpa
from warploom.integrations.ring import ring_attention, ring_positions
from warploom.integrations.transformers import register_with_transformers
from warploom.interface.attention import flash_attn_func, flash_attn_varlen_func
from warploom.interface.explain import explain
from warploom.interface.kvcache import flash_attn_with_kvcache
from warploom.interface.passes import flash_attn_backward, flash_attn_forward
from warploom.interface.targets import emulate
from warploom.kernels.spec import Config
from warploom.reference.linear import quantized_linear
from warploom.reference.merge import merge_attention
from warploom.reference.offsets import complete_cumsum, exclusive_cumsum, inclusive_cumsum, offset_per_key
from warploom.reference.padding import pad_input, unpad_input
from warploom.reference.quantization import dequantize_fp8, quantize_fp8
from warploom.reference.ranges import chunk_ranges, document_ranges, prefix_ranges, span_ranges

_sdpa.register()

__all__ = [
    "Config",
    "MaskPlan",
    "chunk_ranges",
    "complete_cumsum",
    "dequantize_fp8",
    "document_ranges",
    "emulate",
    "exclusive_cumsum",
    "explain",
    "flash_attn_backward",
    "flash_attn_forward",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "inclusive_cumsum",
    "merge_attention",
    "offset_per_key",
    "pad_input",
    "plan_mask",
    "prefix_ranges",
    "quantize_fp8",
    "quantized_linear",
    "register_with_transformers",
    "ring_attention",
    "ring_positions",
    "span_ranges",
    "unpad_input",
]
