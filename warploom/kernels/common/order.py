"""The order in which a launch's tiles go out. It works on plain ints too, for the timing model.

Tiles go out longest first, within sections of heads whose streamed tensors fit in L2 together. Both ideas
are FlashAttention-3's.
"""

from typing import Any, NamedTuple

from cutlass import Int32, cute

from warploom.kernels.common.call import Call, Options
from warploom.kernels.common.mask import Integer
from warploom.kernels.common.query_blocks import QueryBlocks
from warploom.kernels.common.sequences import Entry
from warploom.kernels.common.splits import splits_of
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tracing import ceil_quotient, greatest, least, quotient, select
from warploom.kernels.spec import L2_BYTES

# Under a causal mask the mean tile is half of the longest, so two waves last as long as the longest does.
_LAST_WAVES = 2


class Work(NamedTuple):
    """What a launch's tiles and their walks follow from."""

    options: Options
    batch: Int32
    heads: Int32  # of the own side. A pack of heads counts as one, and each split of it as one.
    group: Int32  # query heads, or packs of them, for each key head
    rows: Int32
    other_rows: Int32
    plan: cute.Tensor | None = None
    splits: Int32 | None = None  # SMs that share each tile's walk, in a kernel where all have as many
    dropped: cute.Tensor | None = None
    partials: cute.Tensor | None = None
    blocks: QueryBlocks | None = None  # in a precise backward

    @staticmethod
    def of(tiling: Tiling, call: Call, plan: cute.Tensor | None) -> "Work":
        (own, other), serving, pack = tiling.own_first(call.q, call.k), call.serving, tiling.spec.pack
        heads, group = quotient(own.shape[2], pack), quotient(call.q.shape[2], call.k.shape[2] * pack)
        work = Work(call.options, call.batch, heads, group, own.shape[0], other.shape[0], plan)
        if serving is not None:
            return work._replace(dropped=serving.dropped, partials=serving.partials)
        if tiling.spec.kind == "backward" and tiling.spec.precise:
            work = work._replace(blocks=QueryBlocks.of(tiling.spec, call))
        return work if tiling.by_queries else work.split(call.gradients.dkv_splits)

    def split(self, splits: Int32) -> "Work":
        return self._replace(heads=self.heads * splits, splits=splits)

    def launch_options(self, tiling: Tiling, sm_count: Int32, threads: int) -> dict[str, Any]:
        """For a persistent kernel, whose start may overlap the kernel that prepares for it."""
        spec, ctas = tiling.spec, tiling.spec.config.ctas
        tiles = cute.size(self.plan) if spec.ragged else self.dense_blocks(tiling)
        clusters = greatest(quotient(sm_count, ctas), 1)
        clusters = least(least(tiles, clusters) * least(self.heads, clusters), clusters)
        return {
            "grid": [clusters * ctas, 1, 1],
            "block": [threads, 1, 1],
            "cluster": [ctas, 1, 1] if ctas > 1 else None,
            "min_blocks_per_mp": 1,
            "use_pdl": tiling.is_dependent,
        }

    def dense_blocks(self, tiling: Tiling) -> Int32:
        """A dense batch has so many tiles for each of `heads`."""
        return self.batch * ceil_quotient(self.rows, tiling.tile_rows)

    def tile(self, tiling: Tiling, index: Int32, clusters: Int32, entry: Entry | None = None) -> Tile:
        """The `index`th to go out. A ragged batch's `entry` is the plan's number `index // heads`."""
        heads, splits = self.heads, 1 if self.splits is None else self.splits
        dense = entry is None
        if entry is None:  # one long sequence of heads
            entry, heads = Entry(0, 0, 0, self.rows, self.rows, 0, self.other_rows, 0), self.batch * heads
        elif tiling.spec.serving:
            splits, first_slot = splits_of(entry)
            heads *= splits
        blocks = ceil_quotient(entry.span, tiling.tile_rows)
        section = section_heads(tiling, entry.other_length, self.group, splits)
        block, head = order(tiling, index - entry.first_entry * self.heads, blocks, heads, section, clusters)
        sequence = entry.sequence
        if dense and tiling.spec.bias:  # sequences that share a bias go out together, and find it in L2
            together = splits * (self.group if tiling.by_queries else 1)
            unit, key_head = quotient(head, together), quotient(head, together * self.batch)
            sequence, head = unit - key_head * self.batch, head - (unit - key_head) * together
        elif dense:
            sequence = quotient(head, self.heads)
            head -= sequence * self.heads
        head, split = quotient(head, splits), head - quotient(head, splits) * splits
        other_head = quotient(head, self.group) if tiling.by_queries else head * self.group
        rows = entry.start, entry.length, entry.span, entry.other_start, entry.other_length
        first_row = block * tiling.tile_rows
        tile = Tile(first_row, head * tiling.spec.pack, other_head, sequence, *rows, split, splits)
        if not tiling.spec.serving:
            return tile
        return tile._replace(slot=first_slot + (block * self.heads + head) * splits + split)


def section_heads(tiling: Tiling, other_length: Integer, group: Integer, splits: Integer = 1) -> Integer:
    """How many of `Work.heads` share L2."""
    spec = tiling.spec
    if tiling.by_queries:
        key_heads = quotient(L2_BYTES // (2 * (spec.qk_dim + spec.v_dim)), greatest(other_length, 1))
        # Short keys and a large group would take the product past 32 bits.
        return greatest(least(key_heads, quotient(2**30, group * splits)), 1) * group * splits
    rows = quotient(L2_BYTES // spec.streamed_bytes * splits, group)
    return greatest(quotient(rows, greatest(other_length, 1)), 1)


def order(
    tiling: Tiling, index: Integer, blocks: Integer, heads: Integer, section: Integer, clusters: Integer
) -> tuple[Any, Any]:
    """The block and head of the `index`th tile. If causal, late queries and early keys cost most.

    The last section is wide enough that its longest tiles do not start late.
    """
    section = least(section, heads)
    is_even = tiling.spec.mask == "full" and not tiling.spec.listed
    wanted = 0 if is_even else ceil_quotient(_LAST_WAVES * clusters, blocks)
    last_head = heads - least(greatest(section, wanted), heads)  # where the last section starts
    is_last = index >= last_head * blocks
    first_head = select(is_last, last_head, quotient(index, section * blocks) * section)
    width = select(is_last, heads - last_head, least(section, last_head - first_head))
    index -= first_head * blocks
    rank = quotient(index, width)
    return blocks - 1 - rank if tiling.by_queries else rank, first_head + index - rank * width
