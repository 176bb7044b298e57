"""Which configurations a kernel can have, and the rule that picks one where no tuning table does.

What fits, and what is preferred, is each architecture's `budget`.
"""

import itertools
from functools import cache
from typing import Protocol

from warploom.kernels.blackwell import budget as blackwell
from warploom.kernels.decode import budget as decode
from warploom.kernels.draws import PATCH
from warploom.kernels.hopper import budget as hopper
from warploom.kernels.large import budget as large
from warploom.kernels.spec import CELL, CONVERTED_STAGES, FP8, Config, KernelSpec, Pass, round_up

MAX_HEAD_DIM = 512
_DIM_STEPS = {"forward": 16, "backward": 32, "append": 1}
_HEIGHTS, _WIDTHS, _STAGES, _CTAS = (64, 128, 192, 256, 512), range(32, 257, 16), range(1, 5), (1, 2)


class Budget(Protocol):
    def suits(self, spec: KernelSpec, config: Config) -> bool:
        """Whether a kernel that is not for serving can be built so."""

    def preferences(self, spec: KernelSpec) -> list[Config]:
        """For such a kernel, best first. Some may not suit it."""

    def polynomials(self, spec: KernelSpec) -> list[int]:
        """The values that `Config.polynomial` can have, with the default first."""

    def prefill_config(self, spec: KernelSpec) -> Config | None:
        """For a serving kernel on a 16-bit cache, where a training kernel's tiles beat those below."""

    def serving_tiles(self, spec: KernelSpec) -> tuple[tuple[int, ...], int]:
        """A serving kernel's possible `tile_q`, largest first, and its largest `tile_k`."""


_BUDGETS: dict[str, Budget] = {"hopper": hopper, "blackwell": blackwell}


def padded_dim(kind: Pass, dim: int) -> int:
    """The head dim that a kernel is compiled for. TMA fills the difference with zeros."""
    return round_up(dim, _DIM_STEPS[kind])


def widened(spec: KernelSpec) -> KernelSpec:
    """With head dims in steps twice as large. It takes the same calls, and its configs all suit `spec` too.

    The first release had only such kernels, so its bundles and tables name them.
    """
    step = 2 * _DIM_STEPS[spec.kind]
    return spec._replace(qk_dim=round_up(spec.qk_dim, step), v_dim=round_up(spec.v_dim, step))


@cache
def legal_configs(spec: KernelSpec) -> list[Config]:
    """All that the kernel can be built with, whatever the spec's own config. Some of them spill."""
    if spec.decode or spec.is_large:
        return [rule(spec)]
    budget = _BUDGETS[spec.family]
    choices = _HEIGHTS, _WIDTHS, _STAGES, sorted(budget.polynomials(spec)), _CTAS
    every = itertools.starmap(Config, itertools.product(*choices))
    if spec.serving:
        tile_k, prefill = serving_rule(spec).tile_k, _prefill_config(spec)
        fitting = (each for each in every if each.tile_k == tile_k and _suits_serving(spec, each))
        return list(dict.fromkeys([*fitting, *filter(None, [prefill])]))
    return [each for each in every if suits(spec, each)]


def suits(spec: KernelSpec, config: Config) -> bool:
    """If it is not for serving. A block must lie within a mask's cell, and start at a patch's edge."""
    block = config.tile_k if spec.kind == "forward" else config.tile_q
    is_aligned = not (spec.by_cells and CELL % block) and not (spec.dropout and block % PATCH)
    return is_aligned and _BUDGETS[spec.family].suits(spec, config)


def rule(spec: KernelSpec) -> Config:
    """The first of the preferred configurations that is legal."""
    if spec.is_large:
        return large.config(spec)
    if spec.serving:
        return decode.config(spec) if spec.decode else _prefill_config(spec) or serving_rule(spec)
    budget = _BUDGETS[spec.family]
    return next(each for each in budget.preferences(spec) if suits(spec, each))


def _suits_serving(spec: KernelSpec, config: Config) -> bool:
    query = spec.qk_dim * (1 if spec.dtype == FP8 else 2)
    loaded = (spec.qk_dim + spec.v_dim) * (1 if spec.fp8_cache else 2)
    converted = 2 * spec.qk_dim * spec.widens_k + spec.v_dim * (2 * spec.widens_v + spec.transposes_v)
    size = config.tile_q * query + config.tile_k * (config.stages * loaded + CONVERTED_STAGES * converted)
    heights, _ = _BUDGETS[spec.family].serving_tiles(spec)
    return (
        config.ctas == 1 and config.stages > 1 and config.tile_q in heights and size <= spec.chip.tile_bytes
    )


def _prefill_config(spec: KernelSpec) -> Config | None:
    return None if spec.short or spec.fp8_cache else _BUDGETS[spec.family].prefill_config(spec)


def serving_rule(spec: KernelSpec) -> Config:
    """Tiles that suit any serving kernel. Under every config, copies from pages are cut for these."""
    budget = _BUDGETS[spec.family]
    (heights, widest), polynomial = budget.serving_tiles(spec), budget.polynomials(spec)[0]
    tile_k, tile_q = next(
        (tile_k, tile_q)
        for tile_k in (widest, widest // 2, widest // 4)
        for tile_q in heights
        if _suits_serving(spec, Config(tile_q, tile_k, 2))
    )
    deepest_first = (Config(heights[-1] if spec.short else tile_q, tile_k, n, polynomial) for n in (4, 3, 2))
    return next(config for config in deepest_first if _suits_serving(spec, config))
