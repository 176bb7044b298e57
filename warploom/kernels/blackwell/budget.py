"""Which tiles fit in Blackwell's tensor and shared memory, and which are best. It needs no DSL."""

from warploom.kernels.spec import Config, KernelSpec, round_up

TENSOR_COLUMNS = 512
# (tile_q, tile_k, ctas), best first.
_FORWARD_TILES = (
    (256, 128, 1),
    (512, 128, 2),
    (256, 128, 2),
    (256, 96, 1),
    (256, 64, 1),
    (128, 128, 1),
    (128, 96, 1),
    (128, 64, 1),
)


def suits(spec: KernelSpec, config: Config) -> bool:
    return (_suits_forward if spec.kind == "forward" else _suits_backward)(spec, config)


def out_columns(spec: KernelSpec) -> int:
    """That the forward's output takes in tensor memory, which is read in chunks of 32."""
    return round_up(spec.v_dim, 32)


def _suits_forward(spec: KernelSpec, config: Config) -> bool:
    tile_q, tile_k, stages, _, ctas = config
    rows, staging, v_dim = tile_q // ctas, 2 * 128 * 64, round_up(spec.v_dim, 16 * ctas)
    return (
        rows in (128, 256)
        and tile_k in (64, 96, 128)
        and stages > 1
        and 2 * tile_k + rows // 128 * out_columns(spec) <= TENSOR_COLUMNS
        and spec.chip.fits(rows * spec.qk_dim + stages * tile_k * (spec.qk_dim + v_dim) // ctas + staging)
    )


def _suits_backward(spec: KernelSpec, config: Config) -> bool:
    if config.ctas > 1:
        return (
            config[:3] == (128, 256, 1)
            and min(spec.qk_dim, spec.v_dim) >= 96
            and (spec.v_dim <= 128 or spec.qk_dim > 128)
        )
    if config[:3] == (128, 128, 2):
        return max(spec.qk_dim, spec.v_dim) <= 128
    # K, V, one dO, dS, and the staged pieces of dQ.
    fixed = 128 * (spec.qk_dim + spec.v_dim) + 64 * spec.v_dim + 2 * 128 * 64
    return (
        config[:2] == (64, 128)
        and config.stages <= 2
        and (config.stages == 1 or spec.chip.fits(fixed + 2 * 64 * spec.qk_dim))
    )


def preferences(spec: KernelSpec) -> list[Config]:
    brief = spec.short and spec.mask != "window" and not spec.cells
    if spec.kind == "backward":
        large = [Config(128, 256, 1, ctas=2)] * (not spec.short) + [Config(128, 128, 2)] * (not brief)
        return [*large, Config(64, 128, 2), Config(64, 128, 1)]
    stages, polynomial = 3 if spec.qk_dim + spec.v_dim <= 128 else 2, polynomials(spec)[0]
    if spec.short:
        return [Config(128, tile_k, stages, polynomial) for tile_k in ((64,) if brief else (128, 96, 64))]
    return [Config(tile_q, tile_k, stages, polynomial, ctas) for tile_q, tile_k, ctas in _FORWARD_TILES]


def polynomials(spec: KernelSpec) -> list[int]:
    if spec.kind == "backward":
        return [0]
    # sm_103's special-function units keep up. Narrow heads leave the most exponentials for each MMA.
    default = 0 if spec.chip.exponentials > 16 else 8 if spec.qk_dim + spec.v_dim <= 128 else 4
    return [default, *(each for each in range(0, 17, 2) if each != default)]


def serving_tiles(spec: KernelSpec) -> tuple[tuple[int, ...], int]:
    # The warps that a second half would need may have to convert FP8.
    return (128,) if spec.widens_v or spec.v_dim > 128 else (256, 128), 128


def prefill_config(spec: KernelSpec) -> Config | None:
    best = next(each for each in preferences(spec) if suits(spec, each))
    # Each CTA of a pair must have whole positions, and whole boxes of a page.
    if best.tile_k != 128 or (best.ctas > 1 and (128 % spec.pack or spec.page_rows in (1, 128))):
        return None
    # With plain scores, the tuner finds room for so many more exponentials on the FMA units.
    more = 4 if spec.qk_dim <= 64 else 6 if spec.qk_dim <= 128 else 0
    return best._replace(polynomial=best.polynomial + more) if best.polynomial and spec.is_plain else best
