"""Everything that is compiled into a kernel. A spec is the compiler's input and the cache's key.

No length, head count, window size or scale is part of it: those arrive at run time.
"""

from typing import Literal, NamedTuple

Pass = Literal["forward", "backward"]
Mask = Literal["full", "causal", "window"]

PLAN_ENTRY_INTS = 8
# What a precise forward keeps for each row.
ROW_MAXIMUM, ROW_LOG_TOTAL, ROW_TOP_KEY = ROW_STATE = range(3)


class Config(NamedTuple):
    """How a kernel is tiled. It changes the speed, not the meaning."""

    tile_q: int
    tile_k: int
    stages: int  # buffers for each tensor that streams through shared memory
    polynomial: int = 0  # of every 32 exponentials in Blackwell's forward, how many go to the FMA units


class KernelSpec(NamedTuple):
    kind: Pass
    arch: str  # sm90, sm100 or sm103
    dtype: str  # bfloat16 or float16
    qk_dim: int  # padded: the tensors may be narrower
    v_dim: int
    config: Config
    mask: Mask = "full"
    bottom_right: bool = False  # the diagonal's offset is len_k - len_q, not 0
    ragged: bool = False  # lengths are read on the device
    softcap: bool = False
    alibi: bool = False
    prescale: bool = False  # scale the scores before the mask and the maximum, as an unusual scale needs
    deterministic: bool = False
    precise: bool = False

    @property
    def name(self) -> str:
        flags = [flag for flag in self._fields if getattr(self, flag) is True]
        dims = f"d{self.qk_dim}" + f"v{self.v_dim}" * (self.v_dim != self.qk_dim)
        tile = f"{self.config.tile_q}x{self.config.tile_k}"
        return "_".join([self.kind, self.arch, self.dtype, dims, tile, self.mask, *flags])

    @property
    def family(self) -> str:
        """The package that holds the architecture's kernels."""
        return "hopper" if self.arch == "sm90" else "blackwell"

    @property
    def corrects_dq(self) -> bool:
        """The correction needs to know what each row of dS should sum to, which a softcap hides."""
        return self.precise and not self.softcap

    @property
    def statistics(self) -> int:
        """How many numbers the backward needs for each query row."""
        return 3 if self.precise else 2

    @property
    def static_schedule(self) -> bool:
        """Whether all tiles cost the same, so that CTAs take them in turn and need no counter."""
        return self.kind == "forward" and self.mask == "full" and not self.ragged


def most_blocks(rows: int, batch: int, tile: int) -> int:
    """A bound on the tiles that cover `rows` in all, however they are cut into a batch of sequences.

    Each sequence may end in a partial tile, and so may the gaps before the first and after the last.
    """
    return rows // tile + batch + 2


def plan_ints(blocks: int) -> int:
    """The size of a plan: a header, and an entry for each block of a ragged batch."""
    return PLAN_ENTRY_INTS * (1 + blocks)
