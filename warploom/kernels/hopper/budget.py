"""Which tiles fit in Hopper's registers and shared memory, and which are best. It needs no DSL."""

from warploom.kernels.spec import Config, KernelSpec


def suits(spec: KernelSpec, config: Config) -> bool:
    return (_suits_forward if spec.kind == "forward" else _suits_backward)(spec, config)


def _suits_forward(spec: KernelSpec, config: Config) -> bool:
    tile_q, tile_k, stages, _, ctas = config
    accumulators = spec.v_dim // 2 + tile_k * 3 // 4  # registers for O, the scores and the weights
    elements = tile_q * max(spec.qk_dim, spec.v_dim) + stages * tile_k * (spec.qk_dim + spec.v_dim)
    return (
        ctas == 1
        and tile_q <= 192
        and stages > 1
        and accumulators <= (136 if tile_q == 192 else 208)
        and spec.chip.fits(elements)
    )


def _suits_backward(spec: KernelSpec, config: Config) -> bool:
    """A warpgroup can hold dK and dV for 64 keys only up to 320 columns. Past that, two share 64 keys."""
    columns = {
        (64, 64): 512,
        (64, 128): 256 if spec.qk_dim <= 128 else 320 * (spec.qk_dim <= 192 and not spec.precise),
        (128, 128): 128 * (max(spec.qk_dim, spec.v_dim) <= 64),
    }
    return config[2:] == (2, 0, 1) and spec.qk_dim + spec.v_dim <= columns.get(config[:2], 0)


def dq_piece(spec: KernelSpec, config: Config) -> int:
    """How many columns of a block's dQ the backward makes at once."""
    if config.tile_k == 128 and spec.qk_dim > 128:
        return 64  # two stages of these fit. With one, each step would wait for a reduction.
    return spec.qk_dim if spec.qk_dim <= 192 else 128


def query_slices(spec: KernelSpec, config: Config) -> int:
    """In how many parts the backward scores a block, so that S and dP fit beside dK and dV."""
    is_usual = spec.is_plain and not (spec.ragged or spec.has_extras or spec.mask == "window")
    keeps_more = spec.has_derivative or (spec.precise and not is_usual)
    is_crowded = spec.qk_dim > 128 or (keeps_more and config.tile_q == 128)
    return 2 if config.tile_k == 128 and is_crowded else 1


def preferences(spec: KernelSpec) -> list[Config]:
    """The forward's tiles at dims 64, 128 and 256 are those that FlashAttention-3 and 4 found best."""
    brief = spec.short and spec.mask != "window" and not spec.cells
    if spec.kind == "backward":
        return [Config(128, 128, 2)] * (not brief) + [Config(64, 128, 2), Config(64, 64, 2)]
    stages = 3 if spec.qk_dim + spec.v_dim <= 128 else 2
    tile_q = 64 if brief else 192 if max(spec.qk_dim, spec.v_dim) <= 64 and not spec.short else 128
    widest = 64 if brief else 128 if spec.v_dim <= 160 else 96 if spec.v_dim <= 192 else 80
    return [Config(tile_q, tile_k, stages) for tile_k in range(widest, 0, -16)]


def polynomials(spec: KernelSpec) -> list[int]:
    return [0]


def serving_tiles(spec: KernelSpec) -> tuple[tuple[int, ...], int]:
    return (128, 64), 64 if spec.v_dim > 128 else 128


def prefill_config(spec: KernelSpec) -> Config | None:
    return Config(192, 128, 3) if max(spec.qk_dim, spec.v_dim) <= 64 and spec.page_rows != 1 else None
