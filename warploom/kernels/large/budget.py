"""Which calls the kernels for large heads take, and with what tiles. It needs no DSL."""

from collections.abc import Collection

from warploom.kernels.spec import MOST_USUAL_DIM, PIECE_COLUMNS, PIECE_ROWS, Config, KernelSpec, round_up

# Of a CTA's tile. 512 columns of fp32 for each take half of the registers or tensor memory.
ROWS = PIECE_ROWS
PIECE = PIECE_ROWS * PIECE_COLUMNS
_ROPE_STEP = 64  # of the head dim of q and k, beside a latent
_MOST_LATENT_COLUMNS = 576  # of k and v together: two blocks of them must fit beside the queries


def obstacle(dims: tuple[int, int], flags: Collection[str]) -> str | None:
    """Why no kernel takes a call with these head dims and flags of a spec."""
    if (
        "qv" in flags
        and round_up(dims[0], _ROPE_STEP) + round_up(dims[1], 2 * PIECE_COLUMNS) > _MOST_LATENT_COLUMNS
    ):
        taken = "512 beside 64, or 256 beside 320"
        return f"qv has head dim {dims[1]} beside q's {dims[0]}, and the kernels take {taken}"
    if max(dims) > MOST_USUAL_DIM and "bias" in flags and "qv" not in flags:
        return f"bias is given at head dim {max(dims)}, and the kernels take it up to {MOST_USUAL_DIM}"
    return None


def config(spec: KernelSpec) -> Config:
    """Blackwell's MMAs need a pair for their full rate. One CTA is for a tile that it can hold alone."""
    ctas = 2 if spec.family == "blackwell" and not spec.short else 1
    return Config(ctas * ROWS, ctas * ROWS, stages=1, ctas=ctas)


def fitted(spec: KernelSpec) -> KernelSpec:
    """With its config, and with head dims in whole pieces. A pair's CTAs share the summed columns."""
    spec = spec._replace(short=spec.short and spec.family == "blackwell")
    ctas = config(spec).ctas
    summed = PIECE_COLUMNS * (2 if spec.family == "blackwell" else 1)
    step = _ROPE_STEP if spec.qv else summed if spec.tied or spec.kind == "backward" else PIECE_COLUMNS
    spec = spec._replace(tied=spec.tied and ctas == 1)
    return spec._replace(
        qk_dim=round_up(spec.qk_dim, step), v_dim=round_up(spec.v_dim, summed), config=config(spec)
    )
