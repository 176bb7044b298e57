"""Default configurations, and the budgets of shared memory that they come from."""

from functools import cache

from warploom.kernels.spec import FP8, Config, KernelSpec, Pass

MAX_HEAD_DIM = 256
HEAD_DIM_STEP = 8  # TMA moves 16 bytes at a time
SHARED_BYTES = 227 * 1024
TENSOR_COLUMNS = 512
_BOOKKEEPING_BYTES = 3072  # barriers, the tile slot, row statistics
_ELEMENT_BYTES = 2
CONVERTED_STAGES = 2


def padded_dim(kind: Pass, arch: str, dim: int) -> int:
    """The head dim that a kernel is compiled for. TMA fills the difference with zeros."""
    step = 32 if kind == "forward" else 64
    return -(-dim // step) * step


def fits(elements: int) -> bool:
    """Whether this many 16-bit elements fit in shared memory."""
    return elements * _ELEMENT_BYTES + _BOOKKEEPING_BYTES <= SHARED_BYTES


@cache
def default_config(kind: Pass, arch: str, qk_dim: int, v_dim: int) -> Config:
    if arch == "sm90":
        return _hopper_forward(qk_dim, v_dim) if kind == "forward" else _hopper_backward(qk_dim, v_dim)
    return (
        _blackwell_forward(arch, qk_dim, v_dim) if kind == "forward" else _blackwell_backward(qk_dim, v_dim)
    )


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


def _polynomial(arch: str, qk_dim: int, v_dim: int) -> int:
    # sm_103 has twice the special-function rate. Narrow heads leave the most exponentials for each MMA.
    return 0 if arch != "sm100" else 8 if qk_dim + v_dim <= 128 else 4


def _blackwell_forward(arch: str, qk_dim: int, v_dim: int) -> Config:
    """Two query tiles and the widest key tile that fit, or else one query tile."""
    polynomial = _polynomial(arch, qk_dim, v_dim)
    staging, stages = 2 * 128 * 64, 3 if qk_dim + v_dim <= 128 else 2
    return next(
        Config(tile_q, tile_k, stages, polynomial)
        for tile_q in (256, 128)
        for tile_k in (128, 96, 64)
        if 2 * tile_k + tile_q // 128 * v_dim <= TENSOR_COLUMNS
        and fits(tile_q * qk_dim + stages * tile_k * (qk_dim + v_dim) + staging)
    )


def _blackwell_backward(qk_dim: int, v_dim: int) -> Config:
    if max(qk_dim, v_dim) <= 128:
        return Config(tile_q=128, tile_k=128, stages=2)
    fixed = 128 * (qk_dim + v_dim) + 64 * v_dim + 2 * 128 * 64  # K and V, one dO, dS and the shares of dQ
    return Config(tile_q=64, tile_k=128, stages=2 if fits(fixed + 2 * 64 * qk_dim) else 1)


def serving_config(spec: KernelSpec) -> Config:
    """For the spec, whatever its own config. A short one has the fewest rows, and the same key tile."""
    if spec.family == "hopper":
        heights, widest = (128, 64), 128 if spec.v_dim <= 128 else 64
    else:  # the warps of a second half convert an FP8 cache instead
        heights, widest = (128,) if spec.widens_v or spec.v_dim > 128 else (256, 128), 128
    tile_k, tile_q = next(
        (tile_k, tile_q)
        for tile_k in (widest, widest // 2, widest // 4)
        for tile_q in heights
        if _inputs_fit(spec, Config(tile_q, tile_k, 2))
    )
    polynomial = _polynomial(spec.arch, spec.qk_dim, spec.v_dim)
    deepest_first = (Config(heights[-1] if spec.short else tile_q, tile_k, n, polynomial) for n in (4, 3, 2))
    return next(config for config in deepest_first if _inputs_fit(spec, config))


def _inputs_fit(spec: KernelSpec, config: Config) -> bool:
    query = spec.qk_dim * (1 if spec.dtype == FP8 else 2)
    loaded = (spec.qk_dim + spec.v_dim) * (1 if spec.fp8_cache else 2)
    converted = 2 * spec.qk_dim * spec.widens_k + spec.v_dim * (2 * spec.widens_v + spec.transposes_v)
    key = config.stages * loaded + CONVERTED_STAGES * converted
    return config.tile_q * query + config.tile_k * key + _BOOKKEEPING_BYTES <= SHARED_BYTES
