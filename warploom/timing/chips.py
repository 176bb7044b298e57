"""The model's constants. Rates are for one SM and one cycle, and latencies are in cycles.

The rates are from the FlashAttention-4 paper and NVIDIA's programming guide. The latencies of MMAs, barriers,
shared memory and tensor memory are FlashGPU-Sim's. Those marked as assumed have no source.
"""

from typing import NamedTuple

SHARED_BYTES = 128
L2_READ_BYTES, L2_WRITE_BYTES, PEER_BYTES = 64, 32, 32  # assumed
L2_LATENCY, PEER_LATENCY, CTA_LAUNCH = 600, 200, 500  # assumed
TMA_ISSUE, ARRIVAL, TENSOR_MEMORY_LATENCY = 32, 29, 44
TENSOR_MEMORY_COLUMN = 0.5  # cycles for a warp to load or store one


class Chip(NamedTuple):
    name: str
    sm_count: int
    hertz: float  # fitted to FlashAttention-4's published rates. It is low, since these chips throttle.
    memory_bytes_per_second: float
    special_function_cycles: int  # for one warp's exponential
    mma_latency: int
    shared_latency: int


CHIPS = {
    "sm90": Chip("H200", 132, 1.53e9, 4.37e12, 8, 65, 29),
    "sm100": Chip("B200", 148, 1.66e9, 7.10e12, 8, 160, 19),
}
CHIPS["sm103"] = CHIPS["sm100"]._replace(name="B300", special_function_cycles=4)
