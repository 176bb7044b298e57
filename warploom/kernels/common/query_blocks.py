"""The blocks of queries in which the backward keeps its scratch."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import VECTOR, Call, Scratch, batch_entry
from warploom.kernels.common.mask import Band
from warploom.kernels.common.plan import Plan
from warploom.kernels.common.sequences import Entry
from warploom.kernels.common.tracing import (
    Record,
    ceil_quotient,
    least,
    quotient,
    select,
)
from warploom.kernels.spec import ROW_ANCHOR, ROW_LOG_TOTAL, ROW_SCORE, KernelSpec

THREADS = 256  # of a CTA of `prepare` or `finish`
FLOATS = 4  # in 16 bytes


class QueryBlocks(NamedTuple):
    """Scratch comes in blocks of `tile_q` rows, and `first` alone says where a sequence's lie."""

    scratch: Scratch
    per_entry: Int32  # of q's batch axis; 0 if q is packed

    @staticmethod
    def of(spec: KernelSpec, call: Call) -> "QueryBlocks":
        blocks = ceil_quotient(call.q.shape[0], spec.config.tile_q)
        return QueryBlocks(
            call.scratch, select(cute.size(call.q_offsets) > 0, 0, blocks) if spec.ragged else blocks
        )

    def first(self, spec: KernelSpec, sequence: Int32, start: Int32, ordinal: Int32 | None = None) -> Int32:
        """`start` is the sequence's first query. Only a gap between sequences needs its `Entry.ordinal`."""
        dense = sequence * self.per_entry
        if not spec.ragged:
            return dense
        # One block more for each sequence leaves room for its partial block.
        varlen = quotient(start, spec.config.tile_q) + (sequence + 1 if ordinal is None else ordinal)
        return select(self.per_entry == 0, varlen, dense)


def block_of(tensor: cute.Tensor, head: Int32, block: Int32, layout: Any) -> cute.Tensor:
    return cute.make_tensor(tensor[head, block, None].iterator.align(16), layout)


class QueryBlock(Record):
    """The rows of one CTA of `prepare` or `finish`."""

    def __init__(self, spec: KernelSpec, call: Call, per_entry: Int32) -> None:
        self.spec = spec
        q, plan, blocks = call.q, call.query_plan, QueryBlocks(call.scratch, per_entry)
        rows, heads = q.shape[0], q.shape[2]
        index = quotient(cute.arch.block_idx()[0], heads)
        self.head = cute.arch.block_idx()[0] - index * heads
        if spec.ragged:
            self.exists = index < Plan(plan).entries
            entry = Plan(plan).read(index)
        else:
            self.exists, sequence = True, quotient(index, per_entry)
            entry = Entry(sequence, sequence * per_entry, 0, rows, rows, 0, 0, 0)
        block = index - entry.first_entry
        first_row = block * spec.config.tile_q
        self.entry, self.start = batch_entry(q.shape[3], entry.sequence), entry.start + first_row
        self.length, self.span = entry.length - first_row, entry.span - first_row
        self._first_row, self._lengths = first_row, (entry.length, entry.other_length)
        self.sequence, self.first_key = entry.sequence, entry.other_start
        self.scratch_block = block + blocks.first(spec, entry.sequence, entry.start, entry.ordinal)

    def sees_a_key(self, spec: KernelSpec, call: Call, row: Int32) -> Any:
        len_q, len_k = self._lengths if spec.ragged else (call.q.shape[0], call.k.shape[0])
        band, row = Band.of_lengths(spec, len_q, len_k, call.options), self._first_row + row
        return band.first_column(row) < band.end_column(row)

    def vectors(self, tensor: cute.Tensor, row: Int32) -> cute.Tensor:
        """A row as (8, dim / 8)."""
        return cute.zipped_divide(
            tensor[self.start + row, None, self.head, self.entry], cute.make_layout(VECTOR)
        )

    def at(self, row: Int32) -> tuple[Int32, Int32, Int32]:
        return self.entry, self.head, self.start + row

    def state(self, call: Call, row: Int32) -> tuple[Float32, Float32, Int32]:
        """What a precise forward kept. Past the end, it is the last row's."""
        at = self.at(least(row, self.span - 1))
        score, log_total, anchor = (call.row_state[n, *at] for n in (ROW_SCORE, ROW_LOG_TOTAL, ROW_ANCHOR))
        return score, log_total, anchor.bitcast(Int32)


def load_floats(source: cute.Tensor) -> list[Float32]:
    values = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, values)
    return [Float32(values[index]) for index in range(cute.size(values))]
