"""Attention kernels for NVIDIA GPUs in CuTe DSL, with a CPU emulator that runs them."""

from warploom.interface import provider as _provider
from warploom.interface.attention import explain, flash_attn_func, flash_attn_varlen_func
from warploom.interface.kvcache import flash_attn_with_kvcache
from warploom.interface.linear import quantized_linear
from warploom.interface.merge import merge_attention
from warploom.interface.offsets import complete_cumsum, exclusive_cumsum, inclusive_cumsum, offset_per_key
from warploom.interface.padding import pad_input, unpad_input
from warploom.interface.passes import flash_attn_backward, flash_attn_forward
from warploom.interface.quantization import dequantize_fp8, quantize_fp8
from warploom.interface.ring import ring_attention, ring_positions
from warploom.interface.targets import emulate
from warploom.interface.transformers import register_with_transformers
from warploom.kernels.spec import Config

_provider.register()

__version__ = "0.1.0"

__all__ = [
    "Config",
    "complete_cumsum",
    "dequantize_fp8",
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
    "quantize_fp8",
    "quantized_linear",
    "register_with_transformers",
    "ring_attention",
    "ring_positions",
    "unpad_input",
]
