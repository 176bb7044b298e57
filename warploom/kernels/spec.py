"""Everything that is compiled into a kernel. A spec is the compiler's input and the cache's key.

No length, head count, window size or scale is part of it: those arrive at run time.
"""

from typing import Literal, NamedTuple

from warploom.kernels.chips import CHIPS, Chip

Pass = Literal["forward", "backward"]
Mask = Literal["full", "causal", "window"]

FP8 = "float8_e4m3fn"
# Of the kernels' source. Raise it when a kernel gains an argument or loses a fault: a bundle keeps the
# kernels that it was built with, and the host must know how to call them and what they get wrong.
REVISION = 3
DECODE_REVISION = 2  # from which serving kernels split by the real lengths, and share a batch
PRECISE_REVISION = 3  # from which every precise backward corrects dQ, and can leave that to its caller
PLAN_ENTRY_INTS = 8
MAX_SPLITS = 256
SLOTS_FOR_EACH_SM = 2  # for the results of split tiles
_LARGE_SLOTS = 8  # a latent's decoding has few tiles, and needs more splits to leave no SM idle
FAIR_ENOUGH = 1.15  # a tile is not split if it is within this factor of an SM's part of the call
LEAST_SPLIT_BLOCKS = 4  # so that a split's start and its partial result stay a small cost
L2_BYTES = 32 * 2**20  # of an H100's 50 MB: the rest is for the tensors that pass through once
CONVERTED_STAGES = 2  # buffers for an FP8 tile that must be rewritten for the MMAs
# What a precise forward keeps for each row: its anchor's score, the log of its sum against that, and the
# anchor. The sum is the keys' alone, without a sink.
ROW_SCORE, ROW_LOG_TOTAL, ROW_ANCHOR = ROW_STATE = range(3)
MOST_USUAL_DIM = 256  # larger heads have kernels of their own: see `large/`
PIECE_ROWS, PIECE_COLUMNS = 64, 128  # in which those move their operands
CELL = 128  # queries and keys in a cell of a mask
EMPTY_CELL, FULL_CELL, FIRST_PARTIAL_CELL = range(3)  # the partial ones are numbered on from there


class Config(NamedTuple):
    """How a kernel is tiled. It changes the speed, not the meaning."""

    tile_q: int
    tile_k: int
    stages: int  # buffers for each tensor that streams through shared memory
    polynomial: int = 0  # of every 32 exponentials in Blackwell's forward, how many go to the FMA units
    ctas: int = 1  # that share a tile and its MMAs. Blackwell can have 2.


NO_CONFIG = Config(0, 0, 0)  # of a spec whose tiles are yet to be chosen, or do not matter


class KernelSpec(NamedTuple):
    kind: Pass | Literal["append"]
    arch: str  # sm90, sm100 or sm103
    dtype: str  # of q: bfloat16, float16 or FP8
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
    short: bool = False  # tiled for short sequences, or a narrow window. It takes any length all the same.
    serving: bool = False  # a ragged forward that can split the keys
    pack: int = 1  # pack_gqa: heads in a forward's tile. Row r is head r % pack of position r // pack
    page_rows: int = 0  # for serving: keys that one copy takes from a page, or 0 without a table
    fp8_cache: bool = False  # for serving: k and v are FP8
    revision: int = REVISION  # only a bundle's kernels can have an earlier one
    decode: bool = False  # for serving few queries. It takes any group, with any pages or none.
    new_dtype: str = ""  # for an append: of the new rows
    rotary_dtype: str = ""  # for an append: of the rotary tables, if it has some
    ranges: bool = False  # this and the next two are masks that are data: see `common/patterns.py`
    cells: bool = False
    draft: bool = False
    bias: bool = False
    fp32_bias: bool = False  # or else it has q's dtype
    dropout: bool = False
    max_logit: bool = False
    qv: bool = False  # v is a latent, which also adds to the scores
    tied: bool = False  # k is v, and a forward reads it once
    indices: bool = False  # each query lists its keys, and the lists become a pattern
    gathers: bool = False  # or else a forward reads the listed keys alone

    @property
    def name(self) -> str:
        flags = [flag for flag in self._fields if getattr(self, flag) is True]
        if self.kind == "append":
            flags += [f"from_{self.new_dtype}"] * (self.new_dtype != self.dtype)
            return "_".join(
                [
                    "append",
                    self.arch,
                    self.dtype,
                    *flags,
                    *[f"rotary_{self.rotary_dtype}"] * bool(self.rotary_dtype),
                ]
            )
        dims = f"d{self.qk_dim}" + f"v{self.v_dim}" * (self.v_dim != self.qk_dim)
        tile = f"{self.config.tile_q}x{self.config.tile_k}" + "_paired" * (self.config.ctas > 1)
        flags += [f"pack{self.pack}"] * (self.pack > 1) + [f"page{self.page_rows}"] * (self.page_rows > 0)
        return "_".join([self.kind, self.arch, self.dtype, dims, tile, self.mask, *flags])

    @property
    def contradiction(self) -> str | None:
        """Why no call could ask for this spec, if its flags exclude each other."""
        if self.deterministic and self.kind == "forward":
            return "deterministic is set, which only a backward kernel can be"
        if self.prescale and (self.softcap or self.alibi or self.bias):
            return "prescale is set, which no kernel with softcap or alibi is, nor one with a bias"
        return None

    @property
    def pass_(self) -> Pass:
        """An append is part of a forward."""
        return "backward" if self.kind == "backward" else "forward"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.arch]

    @property
    def family(self) -> str:
        """The package that holds the architecture's kernels."""
        return self.chip.family

    @property
    def kernel(self) -> str:
        """The module of `warploom.kernels` whose `launch` this is compiled from."""
        if self.decode or self.kind == "append":
            return f"decode.{self.kind}"
        if self.is_large:
            return f"{self.family}.large.{self.kind}"
        if (self.family, self.kind) != ("blackwell", "backward"):
            return f"{self.family}.{self.kind}"
        if self.dq_apart:  # dK and dV fit in tensor memory together up to 320 columns
            return f"blackwell.backward.{'latent' if self.qk_dim + self.v_dim <= 320 else 'wide'}_dkv"
        return f"blackwell.backward.{'pair' if self.config.ctas > 1 else 'single'}"

    @property
    def is_large(self) -> bool:
        """Whether it takes the kernels for large heads. Those are also the ones that gather."""
        return max(self.qk_dim, self.v_dim) > MOST_USUAL_DIM or self.qv or self.gathers

    @property
    def slots_for_each_sm(self) -> int:
        """Or for each pair."""
        return _LARGE_SLOTS if self.is_large else SLOTS_FOR_EACH_SM

    @property
    def cache_dtype(self) -> str:
        return FP8 if self.fp8_cache else self.dtype

    @property
    def out_dtype(self) -> str:
        return "bfloat16" if self.dtype == FP8 else self.dtype

    @property
    def positions(self) -> int:
        """How many positions of a sequence a tile of queries covers."""
        return 1 if self.gathers else self.config.tile_q // self.pack

    @property
    def widens_k(self) -> bool:
        """Both operands of an MMA have the same width."""
        return self.fp8_cache and (self.dtype != FP8 or self.decode)

    @property
    def widens_v(self) -> bool:
        """An FP8 product on Hopper needs a second accumulator, and the widest heads leave it no registers."""
        return self.widens_k or (self.fp8_cache and not self.chip.full_fp8 and self.v_dim > 128)

    @property
    def transposes_v(self) -> bool:
        """Hopper's MMA can transpose only 16-bit operands itself."""
        return self.fp8_cache and not self.chip.full_fp8 and not self.widens_v

    @property
    def weights_dtype(self) -> str:
        """Of the operands of P V."""
        return self.out_dtype if self.is_large else "float16" if self.widens_v else self.dtype

    @property
    def listed(self) -> bool:
        """Whether the scheduler lists each tile's steps."""
        return (self.ranges or self.cells or self.draft or self.indices) and not self.decode

    @property
    def by_cells(self) -> bool:
        """Whether a mask is kept in cells, so that a block must lie within one."""
        return self.cells or self.indices

    @property
    def has_extras(self) -> bool:
        return self.listed or self.draft or self.bias or self.dropout or self.max_logit

    @property
    def bias_dtype(self) -> str:
        return "float32" if self.fp32_bias else self.out_dtype

    @property
    def is_plain(self) -> bool:
        """Whether the softmax is all that happens to a score."""
        return not (self.softcap or self.alibi or self.bias or self.prescale or self.dropout)

    @property
    def has_derivative(self) -> bool:
        """Whether an operation on the scores has one, for which the backward needs more registers."""
        return self.softcap

    @property
    def corrects_dq(self) -> bool:
        return self.exports_dq or (self.precise and not self.softcap)

    @property
    def exports_dq(self) -> bool:
        return self.precise and self.revision >= PRECISE_REVISION

    @property
    def row_sum_planes(self) -> int:
        """How many threads add to a row's sum of dS in no fixed order. Each has a sum of its own."""
        return self.config.ctas

    @property
    def accumulates_dq(self) -> bool:
        """Whether dQ passes through memory in fp32."""
        return not self.dq_apart or self.corrects_dq

    @property
    def dq_apart(self) -> bool:
        """Whether a second kernel makes dQ. A pair has no room for it beside dK and dV above dim 128."""
        return self.kind == "backward" and (self.is_large or (self.config.ctas > 1 and self.qk_dim > 128))

    @property
    def statistics(self) -> int:
        """How many numbers the backward needs for each query row."""
        return 3 if self.precise else 2

    @property
    def staged_statistics(self) -> int:
        """How many of those pass through shared memory. The third is seldom read, and room is scarce."""
        is_wanted = (self.has_derivative and not self.dq_apart) or self.config.tile_q < 128
        return self.statistics if is_wanted else 2

    @property
    def row_sum_room(self) -> int:
        """In 16-bit elements of shared memory: each warp's sums of dS, if the staged dS cannot give them."""
        by_warps = self.corrects_dq and self.has_derivative
        return (
            by_warps * 2 * self.config.tile_q * (self.config.tile_k // 16 if self.family == "hopper" else 4)
        )

    @property
    def streamed_bytes(self) -> int:
        """For each query of each head that a key tile visits: Q, dO and the fp32 sums of dQ."""
        return (2 if self.is_large else 6) * self.qk_dim + 2 * self.v_dim

    @property
    def static_schedule(self) -> bool:
        """Whether CTAs take the tiles round robin, with no counter, as some of an old bundle's do."""
        return self.revision == 0 and self.kind == "forward" and self.mask == "full" and not self.ragged


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def most_blocks(rows: int, batch: int, tile: int) -> int:
    """A bound on the tiles that cover `rows` in all, however they are cut into a batch of sequences.

    Each sequence may end in a partial tile, and so may the gaps before the first and after the last.
    """
    return rows // tile + batch + 2


def plan_ints(blocks: int) -> int:
    """The size of a plan: a header, and an entry for each block of a ragged batch."""
    return PLAN_ENTRY_INTS * (1 + blocks)
