"""Default configurations, and the budgets of shared memory that they come from."""

from functools import cache

from warploom.kernels.spec import Config, Pass

MAX_HEAD_DIM = 256
HEAD_DIM_STEP = 8  # TMA moves 16 bytes at a time
SHARED_BYTES = 227 * 1024
_BOOKKEEPING_BYTES = 2048  # barriers, the tile slot, row statistics
_ELEMENT_BYTES = 2


def padded_dim(kind: Pass, arch: str, dim: int) -> int:
    """The head dim that a kernel is compiled for. TMA fills the difference with zeros."""
    step = 32 if kind == "forward" else 64
    return -(-dim // step) * step


def fits(elements: int) -> bool:
    """Whether this many 16-bit elements fit in shared memory."""
    return elements * _ELEMENT_BYTES + _BOOKKEEPING_BYTES <= SHARED_BYTES


@cache
def default_config(kind: Pass, arch: str, qk_dim: int, v_dim: int) -> Config:
    return _hopper_forward(qk_dim, v_dim) if kind == "forward" else _hopper_backward(qk_dim, v_dim)


def _hopper_forward(qk_dim: int, v_dim: int) -> Config:
    """The tiles at dims 64, 128 and 256 are those that FlashAttention-3 and 4 found best."""
    if max(qk_dim, v_dim) <= 64:
        return Config(tile_q=192, tile_k=128, stages=3)
    # The accumulator of O leaves less room in the registers for the scores.
    widest = 128 if v_dim <= 160 else 96 if v_dim <= 192 else 80
    candidates = range(widest, 0, -16)
    tile_k = next(n for n in candidates if fits(128 * max(qk_dim, v_dim) + 2 * n * (qk_dim + v_dim)))
    return Config(tile_q=128, tile_k=tile_k, stages=2)


def _hopper_backward(qk_dim: int, v_dim: int) -> Config:
    # A warpgroup can hold dK and dV for 64 keys only up to 256 columns. Past that, two share 64 keys.
    if qk_dim + v_dim > 256 or qk_dim > 128:
        return Config(tile_q=64, tile_k=64, stages=2)
    return Config(tile_q=128 if qk_dim + v_dim <= 128 else 64, tile_k=128, stages=2)
