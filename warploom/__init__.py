"""Attention kernels for NVIDIA GPUs in CuTe DSL, with a CPU emulator that runs them."""

from warploom.interface.attention import explain, flash_attn_func, flash_attn_varlen_func
from warploom.interface.linear import quantized_linear
from warploom.interface.offsets import complete_cumsum, exclusive_cumsum, inclusive_cumsum, offset_per_key
from warploom.interface.padding import pad_input, unpad_input
from warploom.interface.passes import flash_attn_backward, flash_attn_forward
from warploom.interface.quantization import dequantize_fp8, quantize_fp8
from warploom.interface.targets import emulate

__version__ = "0.1.0"

__all__ = [
    "complete_cumsum",
    "dequantize_fp8",
    "emulate",
    "exclusive_cumsum",
    "explain",
    "flash_attn_backward",
    "flash_attn_forward",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "inclusive_cumsum",
    "offset_per_key",
    "pad_input",
    "quantize_fp8",
    "quantized_linear",
    "unpad_input",
]
