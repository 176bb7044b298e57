"""The kernels' run-time arguments, in order. Each is named here and nowhere else.

The compiler makes its signature from this table, the launcher its records (`common/call.py`), and the host
its call (`interface/launch.py`). To add an argument, add a line with the revision that brings it, and raise
`spec.REVISION`. A bundle's earlier kernels are then called without it, so never change or move a line.
To retire one, give it the last revision that takes it.
"""

import math
from collections import namedtuple
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from warploom.kernels.spec import (
    CELL,
    DECODE_REVISION,
    PRECISE_REVISION,
    KernelSpec,
    most_blocks,
    plan_ints,
)

Condition = Callable[[KernelSpec], object]
Shape = tuple[int, ...]

MOST_DROPPED = 2**28  # more count as this many, so that the diagonal's offset stays within 32 bits
_SPARE_STEPS = 3  # that a walk may read past the end of its list
PARTIAL_PAD = 4  # columns after a row of a partial result: its LSE, and room to keep the rows aligned


def _always(spec: KernelSpec) -> bool:
    return True


class Scalar(NamedTuple):
    dtype: str


class Operand(NamedTuple):
    """(batch, length, heads, dim), laid out so that TMA can move it."""

    dtype: Callable[[KernelSpec], str] = attrgetter("dtype")
    written: bool = False


class Array(NamedTuple):
    """Any other tensor. An empty one stands for one that this call leaves out."""

    dtype: str | Callable[[KernelSpec], str]
    rank: int
    strided: bool = False  # or else its last axis has stride 1
    align: int = 4

    def dtype_in(self, spec: KernelSpec) -> str:
        return self.dtype if isinstance(self.dtype, str) else self.dtype(spec)


class Sizes(NamedTuple):
    """What the sizes of scratch follow from. q and k have no batch axis if they are packed."""

    batch: int
    q: Shape
    k: Shape
    v_dim: int
    splits: int
    sm_count: int  # of the whole GPU
    keys: int = 0  # of a sequence, at most


class Argument(NamedTuple):
    """The host takes it from the problem's field of this name, unless the launch itself makes it."""

    name: str
    type: Scalar | Operand | Array
    present: Condition = _always  # or else it is None
    field: str = ""  # where the host takes it from, if that has another name
    scratch: Callable[[KernelSpec, Sizes], Shape] | None = None  # its shape, if it is only allocated
    revision: int = 0
    until: float = math.inf


class Group(NamedTuple):
    record: str  # in which the launcher finds these
    taken: Condition  # or else they have no place in the call
    arguments: tuple[Argument, ...]


def _plan(spec: KernelSpec, sizes: Sizes, own: Shape, tile: int, splits: int = 0) -> Shape:
    return (plan_ints(most_blocks(math.prod(own[:-2]), sizes.batch, tile) + splits if spec.ragged else 0),)


def _forward_plan(spec: KernelSpec, sizes: Sizes) -> Shape:
    splits = (
        spec.slots_for_each_sm * sizes.sm_count if spec.serving and spec.revision >= DECODE_REVISION else 0
    )
    return _plan(spec, sizes, sizes.q, spec.positions, splits)


def _query_plan(spec: KernelSpec, sizes: Sizes) -> Shape:
    return _plan(spec, sizes, sizes.q, spec.config.tile_q)


def _key_plan(spec: KernelSpec, sizes: Sizes) -> Shape:
    return _plan(spec, sizes, sizes.k, spec.config.tile_k)


def _partial_out(spec: KernelSpec, sizes: Sizes) -> Shape:
    return (sizes.splits, *(1, *sizes.q)[-4:-1], sizes.v_dim) if sizes.splits > 1 else (0,) * 5


def _partial_lse(spec: KernelSpec, sizes: Sizes) -> Shape:
    batch, rows, heads = (1, *sizes.q)[-4:-1]
    return (sizes.splits, batch, heads, rows) if sizes.splits > 1 else (0,) * 4


def _partials(spec: KernelSpec, sizes: Sizes) -> Shape:
    """As `common/partials.py` lays them out."""
    pack = sizes.q[-2] // sizes.k[-2] if spec.decode else spec.pack
    rows = min(sizes.q[-3] * pack, pack if spec.gathers else spec.config.tile_q)
    shape = (
        spec.slots_for_each_sm * max(sizes.sm_count // spec.config.ctas, 1),
        1 + rows,
        sizes.v_dim + PARTIAL_PAD,
    )
    return shape if sizes.splits > 1 else (0,) * 3


def _partial_dkv(spec: KernelSpec, sizes: Sizes) -> Shape:
    *keys, dim = (1, *sizes.k)[-4:]
    return (sizes.splits, *keys, dim + sizes.v_dim) if sizes.splits > 1 else (0,) * 5


def _query_blocks(spec: KernelSpec, sizes: Sizes) -> Shape:
    """(query heads, blocks of `tile_q` rows)."""
    rows, heads, tile = sizes.q[-3], sizes.q[-2], spec.config.tile_q
    return heads, most_blocks(rows, sizes.batch, tile) if len(sizes.q) == 3 else sizes.batch * -(
        -rows // tile
    )


def _statistics(spec: KernelSpec, sizes: Sizes) -> Shape:
    return *_query_blocks(spec, sizes), spec.statistics * spec.config.tile_q


def _dq_accum(spec: KernelSpec, sizes: Sizes) -> Shape:
    return *_query_blocks(spec, sizes), spec.config.tile_q * spec.qk_dim * spec.accumulates_dq


def _row_sums(spec: KernelSpec, sizes: Sizes) -> Shape:
    return *_query_blocks(spec, sizes), spec.config.tile_q * spec.row_sum_planes


def _attends(spec: KernelSpec) -> bool:
    return spec.kind != "append"


def _lists(spec: KernelSpec, sizes: Sizes) -> Shape:
    """Two for each SM. A step takes one int, and one more for its turn at dQ."""
    (*_, len_q, heads, _), (*_, key_heads, _), (tile_q, tile_k) = sizes.q, sizes.k, spec.config[:2]
    steps = sizes.keys // min(tile_k, CELL) + 1
    if spec.kind == "backward":
        steps = max(steps, (len_q // tile_q + 1) * (heads // key_heads))
    return 2 * max(sizes.sm_count, 2), steps + _SPARE_STEPS, 1 + spec.deterministic


def _summaries(spec: KernelSpec, sizes: Sizes) -> Shape:
    entries, rows = (1, *sizes.q)[-4:-2]
    return entries, most_blocks(rows, sizes.batch if entries == 1 else 0, spec.config.tile_q), 8


def _listed_bits(spec: KernelSpec, sizes: Sizes) -> Shape:
    return *(1, *sizes.q)[-4:-2], -(-sizes.keys // CELL) * (CELL // 32)


def _listed_cells(spec: KernelSpec, sizes: Sizes) -> Shape:
    entries, rows = (1, *sizes.q)[-4:-2]
    return entries, -(-rows // CELL), -(-sizes.keys // CELL)


def _forward(spec: KernelSpec) -> bool:
    return spec.kind == "forward"


def _backward(spec: KernelSpec) -> bool:
    return spec.kind == "backward"


def _summarises(spec: KernelSpec) -> bool:
    return spec.ranges and _backward(spec)


def _may_have_pages(spec: KernelSpec) -> bool:
    return spec.page_rows > 0 or spec.decode or spec.is_large


def _group(record: str, taken: Condition, *arguments: Argument) -> Group:
    return Group(record, taken, arguments)


_if = attrgetter  # this field of the spec is set
_INT, _FLOAT = Scalar("int32"), Scalar("float32")
_INTS, _PLAN = Array("int32", 1), Array("int32", 1, align=16)
_BY_ROW = Array("float32", 3, strided=True)  # (batch, heads, length)
_BY_HEAD = Array("float32", 2, strided=True)  # (batch, heads)
_TABLE = Array("int32", 2, strided=True)  # (batch, pages)
_BIAS = Array(attrgetter("bias_dtype"), 4, align=2)  # (batch, heads, queries, keys)
_rotates = _if("rotary_dtype")
_ANGLES = Array(attrgetter("rotary_dtype"), 2, strided=True, align=2)  # (positions, pairs)

SIGNATURE = (
    _group(
        "call",
        _attends,
        Argument("q", Operand()),
        Argument("k", Operand(attrgetter("cache_dtype"))),  # with a page table, a page in each batch entry
        Argument("v", Operand(attrgetter("cache_dtype"))),
        Argument("out", Operand(attrgetter("out_dtype"), written=True)),
        Argument("lse", _BY_ROW),
        Argument("q_offsets", _INTS, _if("ragged"), field="q_lengths.offsets"),
        Argument("q_used", _INTS, _if("ragged"), field="q_lengths.used"),
        Argument("k_offsets", _INTS, _if("ragged"), field="k_lengths.offsets"),
        Argument("k_used", _INTS, _if("ragged"), field="k_lengths.used"),
    ),
    _group(
        "options",
        _attends,
        Argument("scale", _FLOAT),
        Argument("softcap", _FLOAT),
        Argument("left", _INT),  # an unbounded side is wide enough to hide nothing
        Argument("right", _INT),
        Argument("alibi_slopes", _BY_HEAD, _if("alibi")),
        Argument("sink", Array("float32", 1)),
    ),
    _group(
        "call",
        _attends,
        Argument("batch", _INT),
        Argument("sm_count", _INT),
        Argument("residual", Operand(written=True), _if("precise")),  # what rounding took from out
        Argument("row_state", Array("float32", 4), _if("precise")),  # (ROW_STATE, batch, heads, length)
    ),
    _group(
        "call",
        _forward,
        Argument(
            "plan", _PLAN, lambda spec: not (spec.static_schedule or spec.decode), scratch=_forward_plan
        ),
    ),
    _group(
        "serving",
        _if("serving"),
        Argument("page_table", _TABLE, _may_have_pages),
        Argument("q_descale", _BY_HEAD, _if("fp8_cache"), field="descales.q"),  # by key head
        Argument("k_descale", _BY_HEAD, _if("fp8_cache"), field="descales.k"),
        Argument("v_descale", _BY_HEAD, _if("fp8_cache"), field="descales.v"),
        Argument("splits", _INT),  # at most. Until revision 1 it was their exact number.
        Argument("partial_out", Array("float32", 5, align=16), scratch=_partial_out, until=1),
        Argument("partial_lse", Array("float32", 4), scratch=_partial_lse, until=1),
        Argument("dropped", _INTS, revision=1),  # keys past the end of the cache, which move the diagonal
        Argument("leftpad", _INTS, revision=2),
        Argument("partials", Array("float32", 3, align=16), scratch=_partials, revision=2),
        # Sequences with no more than these are the decode kernel's, and the others the tiled kernel's.
        Argument("most_queries", _INT, revision=2),
    ),
    _group(
        "gradients",
        _backward,
        Argument("d_out", Operand()),
        Argument("dq", Operand(written=True)),
        Argument("dk", Operand(written=True)),
        Argument("dv", Operand(written=True)),
        Argument("d_lse", _BY_ROW),
        Argument("sink_terms", _BY_ROW),  # each row's part of its head's sink's gradient
        Argument("dkv_splits", _INT, field="splits", revision=1),  # SMs that share a key tile's walk
        Argument("partial_dkv", Array("float32", 5, align=16), scratch=_partial_dkv, revision=1),
        # In dq's place: its fp32 sums with no correction. Each row has four more: how far its dS misses its
        # sum, its anchor's row in k as an int, and two spare ones.
        Argument("dq_share", Array("float32", 4, align=16), _if("precise"), revision=PRECISE_REVISION),
    ),
    _group(
        "scratch",
        _backward,
        # A block's shifts, then its deltas, and if precise its bases.
        Argument("statistics", Array("float32", 3, align=16), scratch=_statistics),
        # The fp32 sums of dQ, in an order that the kernel chooses.
        Argument("dq_accum", Array("float32", 3, align=16), scratch=_dq_accum),
        # How many key tiles have added to a block.
        Argument("dq_order", Array("int32", 2), _if("deterministic"), scratch=_query_blocks),
        # How far each row of the rounded dS is from the sum that it should have.
        Argument("row_sums", Array("float32", 3), _if("corrects_dq"), scratch=_row_sums),
    ),
    _group(
        "call",
        _backward,
        Argument("query_plan", _PLAN, _if("ragged"), scratch=_query_plan),
        Argument("key_plan", _PLAN, scratch=_key_plan),
    ),
    _group(
        "options",
        _if("has_extras"),
        # (batch, length, ranges, 2)
        Argument("key_ranges", Array("int32", 4, strided=True), _if("ranges"), field="extras.key_ranges"),
        Argument("summaries", Array("int32", 3, align=16), _summarises, scratch=_summaries),
        Argument("matrix", Array("uint8", 4, strided=True, align=1), _if("cells"), field="masks.matrix"),
        Argument("cells", Array("int32", 4), _if("cells"), field="masks.cells"),  # written from any matrix
        Argument("bits", Array("int32", 4), _if("cells"), field="masks.bits"),  # (cell, by key?, row, word)
        Argument("draft", Array("uint8", 3, strided=True, align=1), _if("draft"), field="masks.draft"),
        Argument("lists", Array("int32", 3), _if("listed"), scratch=_lists),
        Argument(
            "bias", _BIAS._replace(align=16), _if("bias"), field="masks.bias"
        ),  # its rows are aligned too
        Argument("seed", Array("int64", 1, align=8), _if("dropout"), field="dropout.seed"),
        Argument("threshold", _INT, _if("dropout"), field="dropout.threshold"),
        Argument("keep_rate", _FLOAT, _if("dropout"), field="dropout.keep_rate"),
        Argument("max_logit", Array("float32", 1), _if("max_logit"), field="extras.max_logit"),  # is raised
    ),
    _group(
        "gradients",
        lambda spec: _backward(spec) and spec.bias,
        Argument("d_bias", _BIAS, field="extras.d_bias"),
    ),
    _group("call", _if("qv"), Argument("qv", Operand())),
    _group(
        "options",
        lambda spec: spec.indices or spec.gathers,
        Argument("key_indices", Array("int32", 3, strided=True)),  # (batch, length, listed keys)
        # A bit for each of a query's keys, and whether some query of a cell lists some key of it.
        Argument("listed_bits", Array("int32", 3, align=16), _if("indices"), scratch=_listed_bits),
        Argument("listed_cells", Array("int32", 3), _if("indices"), scratch=_listed_cells),
    ),
    _group(
        "append",
        lambda spec: spec.kind == "append",
        Argument("new_k", Operand(attrgetter("new_dtype")), field="new.k"),
        Argument("new_v", Operand(attrgetter("new_dtype")), field="new.v"),
        Argument("new_offsets", _INTS, field="new.offsets"),
        Argument("k_cache", Operand(attrgetter("cache_dtype"), written=True), field="k"),
        Argument("v_cache", Operand(attrgetter("cache_dtype"), written=True), field="v"),
        Argument("page_table", _TABLE),
        Argument("k_descale", _BY_HEAD, _if("fp8_cache"), field="descales.k"),
        Argument("v_descale", _BY_HEAD, _if("fp8_cache"), field="descales.v"),
        Argument("sequences", _INT, field="batch"),
        Argument("cache_seqlens", _INTS, field="new.seqlens"),
        Argument("cache_seqlen", _INT, field="new.seqlen"),  # of them all, if those are left out
        Argument("lengths", _INTS),  # written: with the new rows
        Argument("overflow", _INTS),  # written: the attention's `dropped`
        Argument("queries", Operand(), _rotates, field="q"),
        Argument("rotated", Operand(written=True), _rotates),
        Argument("query_offsets", _INTS, _rotates, field="q_lengths.offsets"),
        Argument("queries_move", _INT, _rotates, field="has_mask"),  # or else all stand at the first new key
        Argument("cos", _ANGLES, _rotates, field="new.rotary.cos"),
        Argument("sin", _ANGLES, _rotates, field="new.rotary.sin"),
        Argument("interleaved", _INT, _rotates, field="new.rotary.interleaved"),
        Argument("rotary_seqlens", _INTS, _rotates, field="new.rotary.seqlens"),
    ),
)


def arguments_by_record(spec: KernelSpec) -> list[tuple[str, Argument]]:
    """Those that have a place in a call of this kernel, present or not."""
    taken = ((group.record, each) for group in SIGNATURE if group.taken(spec) for each in group.arguments)
    return [(record, each) for record, each in taken if each.revision <= spec.revision <= each.until]


def arguments(spec: KernelSpec) -> list[Argument]:
    return [each for _, each in arguments_by_record(spec)]


def record(name: str, *more: str) -> Any:
    """A named tuple with a field for each of a record's arguments, and then `more`. All default to None."""
    fields = [each.name for group in SIGNATURE if group.record == name for each in group.arguments]
    return namedtuple(name, [*fields, *more], defaults=[None] * (len(fields) + len(more)))
