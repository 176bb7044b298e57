"""Which configurations a kernel can have, and the rule that picks one where no tuning table does."""

import itertools
from functools import cache

from warploom.kernels.spec import FP8, Config, KernelSpec, Pass

MAX_HEAD_DIM = 256
HEAD_DIM_STEP = 8  # TMA moves 16 bytes at a time
SHARED_BYTES = 227 * 1024
TENSOR_COLUMNS = 512
CONVERTED_STAGES = 2
_BOOKKEEPING_BYTES = 3072  # barriers, the tile slot, row statistics
_ELEMENT_BYTES = 2
_PAIRED_DIMS = (128, 128), (256, 256)  # of the backward
_STAGES = range(1, 5)
_POLYNOMIALS = range(0, 17, 2)


def padded_dim(kind: Pass, dim: int) -> int:
    """The head dim that a kernel is compiled for. TMA fills the difference with zeros."""
    step = 32 if kind == "forward" else 64
    return -(-dim // step) * step


def fits(elements: int) -> bool:
    """Whether this many 16-bit elements fit in shared memory."""
    return elements * _ELEMENT_BYTES + _BOOKKEEPING_BYTES <= SHARED_BYTES


@cache
def legal_configs(spec: KernelSpec) -> list[Config]:
    """All that the kernel can be built with, whatever the spec's own config. Some of them spill."""
    heights, widths = (64, 128, 192, 256, 512), range(32, 257, 16)
    polynomials = (
        _POLYNOMIALS if (spec.family, spec.kind, spec.precise) == ("blackwell", "forward", False) else (0,)
    )
    every = itertools.starmap(Config, itertools.product(heights, widths, _STAGES, polynomials, (1, 2)))
    if spec.serving:
        tile_k = rule(spec).tile_k  # the copies from pages are cut for it
        return [each for each in every if each.tile_k == tile_k and _suits_serving(spec, each)]
    return [each for each in every if _SUITS[spec.family, spec.kind](spec, each)]


def _suits_hopper_forward(spec: KernelSpec, config: Config) -> bool:
    tile_q, tile_k, stages, _, ctas = config
    accumulators = spec.v_dim // 2 + tile_k * 3 // 4  # registers for O, the scores and the weights
    elements = tile_q * max(spec.qk_dim, spec.v_dim) + stages * tile_k * (spec.qk_dim + spec.v_dim)
    return (
        ctas == 1
        and tile_q <= 192
        and stages > 1
        and accumulators <= (136 if tile_q == 192 else 208)
        and fits(elements)
    )


def _suits_hopper_backward(spec: KernelSpec, config: Config) -> bool:
    """A warpgroup can hold dK and dV for 64 keys only up to 256 columns. Past that, two share 64 keys."""
    widest = {(64, 64): 2 * MAX_HEAD_DIM, (64, 128): 256 * (spec.qk_dim <= 128), (128, 128): 128}.get(
        config[:2], 0
    )
    return config[2:] == (2, 0, 1) and spec.qk_dim + spec.v_dim <= widest


def _suits_blackwell_forward(spec: KernelSpec, config: Config) -> bool:
    tile_q, tile_k, stages, _, ctas = config
    rows, staging = tile_q // ctas, 2 * 128 * 64
    return (
        rows in (128, 256)
        and tile_k in (64, 96, 128)
        and stages > 1
        and spec.v_dim % (32 * ctas) == 0
        and 2 * tile_k + rows // 128 * spec.v_dim <= TENSOR_COLUMNS
        and fits(rows * spec.qk_dim + stages * tile_k * (spec.qk_dim + spec.v_dim) // ctas + staging)
    )


def _suits_blackwell_backward(spec: KernelSpec, config: Config) -> bool:
    if config.ctas > 1:
        return config[:3] == (128, 256, 1) and (spec.qk_dim, spec.v_dim) in _PAIRED_DIMS and not spec.precise
    if config[:3] == (128, 128, 2):
        return max(spec.qk_dim, spec.v_dim) <= 128
    fixed = (
        128 * (spec.qk_dim + spec.v_dim) + 64 * spec.v_dim + 2 * 128 * 64
    )  # K, V, one dO, dS, shares of dQ
    return config[:3] == (64, 128, 2 if fits(fixed + 2 * 64 * spec.qk_dim) else 1)


_SUITS = {
    ("hopper", "forward"): _suits_hopper_forward,
    ("hopper", "backward"): _suits_hopper_backward,
    ("blackwell", "forward"): _suits_blackwell_forward,
    ("blackwell", "backward"): _suits_blackwell_backward,
}


def _suits_serving(spec: KernelSpec, config: Config) -> bool:
    query = spec.qk_dim * (1 if spec.dtype == FP8 else 2)
    loaded = (spec.qk_dim + spec.v_dim) * (1 if spec.fp8_cache else 2)
    converted = 2 * spec.qk_dim * spec.widens_k + spec.v_dim * (2 * spec.widens_v + spec.transposes_v)
    size = config.tile_q * query + config.tile_k * (config.stages * loaded + CONVERTED_STAGES * converted)
    shaped = config.ctas == 1 and config.stages > 1 and config.tile_q in _serving_heights(spec)
    return shaped and size + _BOOKKEEPING_BYTES <= SHARED_BYTES


def _serving_heights(spec: KernelSpec) -> tuple[int, ...]:
    if spec.family == "hopper":
        return 128, 64
    return (128,) if spec.widens_v or spec.v_dim > 128 else (256, 128)  # a second half's warps may convert


def rule(spec: KernelSpec) -> Config:
    """The first of the preferred configurations that is legal."""
    if spec.serving:
        return _serving_rule(spec)
    preferred = _forward_preferences(spec) if spec.kind == "forward" else _backward_preferences(spec)
    return next(each for each in preferred if _SUITS[spec.family, spec.kind](spec, each))


def _polynomial(spec: KernelSpec) -> int:
    # sm_103 has twice the special-function rate. Narrow heads leave the most exponentials for each MMA.
    return 0 if spec.arch != "sm100" or spec.precise else 8 if spec.qk_dim + spec.v_dim <= 128 else 4


def _forward_preferences(spec: KernelSpec) -> list[Config]:
    """Hopper's tiles at dims 64, 128 and 256 are those that FlashAttention-3 and 4 found best."""
    narrow = spec.qk_dim + spec.v_dim <= 128
    stages, brief = 3 if narrow else 2, spec.short and spec.mask != "window"
    if spec.family == "hopper":
        tile_q = 64 if brief else 192 if max(spec.qk_dim, spec.v_dim) <= 64 and not spec.short else 128
        widest = 64 if brief else 128 if spec.v_dim <= 160 else 96 if spec.v_dim <= 192 else 80
        return [Config(tile_q, tile_k, stages) for tile_k in range(widest, 0, -16)]
    if spec.short:
        return [
            Config(128, tile_k, stages, _polynomial(spec)) for tile_k in ((64,) if brief else (128, 96, 64))
        ]
    tiles = (
        (256, 128, 1),
        (512, 128, 2),
        (256, 128, 2),
        (256, 96, 1),
        (256, 64, 1),
        (128, 128, 1),
        (128, 96, 1),
        (128, 64, 1),
    )
    return [Config(tile_q, tile_k, stages, _polynomial(spec), ctas) for tile_q, tile_k, ctas in tiles]


def _backward_preferences(spec: KernelSpec) -> list[Config]:
    small = [Config(64, 128, 2), Config(64, 128, 1), Config(64, 64, 2)]
    if spec.short:
        return [Config(128, 128, 2), *small] if spec.mask == "window" else small
    return [Config(128, 256, 1, ctas=2), Config(128, 128, 2), *small]


def _serving_rule(spec: KernelSpec) -> Config:
    """A short kernel has the fewest rows and the same key tile, so that both give a row the same bits."""
    heights, widest = _serving_heights(spec), 64 if spec.family == "hopper" and spec.v_dim > 128 else 128
    tile_k, tile_q = next(
        (tile_k, tile_q)
        for tile_k in (widest, widest // 2, widest // 4)
        for tile_q in heights
        if _suits_serving(spec, Config(tile_q, tile_k, 2))
    )
    deepest_first = (
        Config(heights[-1] if spec.short else tile_q, tile_k, n, _polynomial(spec)) for n in (4, 3, 2)
    )
    return next(config for config in deepest_first if _suits_serving(spec, config))
