"""Tiles in shared memory, and the copies between them and (length, dim, heads, batch) tensors."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import cpasync

from warploom.kernels.common.call import VECTOR, VECTOR_BYTES, batch_entry
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.tracing import (
    WARP_SIZE,
    Record,
    at_caller,
    greatest,
    least,
    quotient,
    select,
    variables,
)

_PATTERN_BYTES = 1024  # a swizzle repeats after at most this much
_WIDEST_SWIZZLE = 128  # bytes
_SIGN_BITS = {1: 0x80808080, 2: 0x80008000}  # in a word, by the size of an element


class TileShape(NamedTuple):
    """A tile is cut into panels of columns. A panel's rows are one swizzle wide, and lie end to end."""

    rows: int
    columns: int
    panel: int  # columns in 128, 64 or 32 bytes
    itemsize: int = 2
    pack: int = 1  # pack_gqa: row r is head r % pack of position r // pack

    @staticmethod
    def widest(rows: int, columns: int, itemsize: int) -> "TileShape":
        return TileShape(rows, columns, math.gcd(columns, _WIDEST_SWIZZLE // itemsize), itemsize)

    @property
    def panels(self) -> int:
        return self.columns // self.panel

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def positions(self) -> int:
        return self.rows // self.pack

    @property
    def vector(self) -> int:
        """Elements in 16 bytes."""
        return VECTOR_BYTES // self.itemsize

    @property
    def depth(self) -> int:
        """How much of K one MMA takes."""
        return 2 * self.vector

    def offset(self, row: int, column: int) -> int:
        """In elements, before the swizzle."""
        return (column // self.panel * self.rows + row) * self.panel + column % self.panel

    def address(self, buffer: cute.Pointer, row: Int32, column: Int32) -> Int32:
        """Of an element in shared memory, after the swizzle."""
        offset = (quotient(column, self.panel) * self.rows + row) * self.panel + (column & self.panel - 1)
        plain = Int32(buffer.toint()) + self.itemsize * offset
        return plain ^ (plain >> 7 & self.panel // self.vector - 1) << 4

    def step_along_row(self, address: Int32, columns: int, stages: Int32) -> Int32:
        """Move an element's address. Its own column must share no bit with `columns`, within the panel."""
        (panels, within), size = divmod(columns, self.panel), self.itemsize
        return (address + stages * (size * self.size) ^ size * within) + size * self.offset(
            0, panels * self.panel
        )

    def descriptor_start(self, buffer: cute.Pointer, is_transposed: bool) -> Int32:
        """The low half of an MMA's matrix descriptor: the address, and the stride between panels."""
        between_panels = self.offset(0, self.panel) // self.vector if is_transposed else 1  # or else unused
        return Int32(buffer.toint() >> 4 & 0x3FFF | between_panels << 16)

    def descriptor_steps(self, is_transposed: bool, depth: int) -> list[int]:
        """What to add to that half for each step of `depth` along K."""
        ks = range(0, self.rows if is_transposed else self.columns, depth)
        offsets = [self.offset(k, 0) if is_transposed else self.offset(0, k) for k in ks]
        return [(after - before) // self.vector for before, after in pairwise(offsets)]

    def swizzle(self) -> Any:
        return cute.make_swizzle((self.panel // self.vector).bit_length() - 1, 4, 3)

    def box(self) -> cute.Layout:
        """One panel as TMA moves it: (positions, columns), and then the heads if it packs some."""
        if self.pack == 1:
            return cute.make_layout((self.rows, self.panel), stride=(self.panel, 1))
        shape = self.positions, self.panel, self.pack
        return cute.make_layout(shape, stride=(self.pack * self.panel, 1, self.panel))

    def layout(self, stages: int) -> cute.Layout:
        """(rows, columns, stages)."""
        shape = self.rows, (self.panel, self.panels), stages
        return cute.make_layout(shape, stride=(self.panel, (1, self.rows * self.panel), self.size))

    def at(self, pointer: cute.Pointer, stages: int = 1) -> cute.Tensor:
        return cute.make_tensor(cute.recast_ptr(pointer, self.swizzle()), self.layout(stages))


def panel_width(*extents: int) -> int:
    """The widest panel that cuts all of these evenly, in 16-bit elements."""
    return math.gcd(_WIDEST_SWIZZLE // 2, *extents)


def allocate(smem: Any, dtype: Any, elements: int) -> cute.Pointer:
    return smem.allocate_array(dtype, elements, byte_alignment=_PATTERN_BYTES)


class Place(NamedTuple):
    """Where a tile starts. Its rows [skipped, rows) count: the others may hold anything."""

    row: Int32
    head: Int32
    sequence: Int32
    rows: Int32
    skipped: Int32 = 0
    column: Int32 = 0

    def below(self, rows: Int32) -> "Place":
        skipped = self.skipped if isinstance(self.skipped, int) else self.skipped - rows  # 0 costs no code
        return self._replace(row=self.row + rows, rows=self.rows - rows, skipped=skipped)


class Mapped(NamedTuple):
    """A tensor with its tensor map, whose box is one panel."""

    atom: Any
    coordinates: cute.Tensor
    tensor: cute.Tensor

    @staticmethod
    def of(tensor: cute.Tensor, box: TileShape, store: bool = False) -> "Mapped":
        op = cpasync.CopyBulkTensorTileS2GOp() if store else cpasync.CopyBulkTensorTileG2SOp()
        layout = cute.make_composed_layout(box.swizzle(), 0, box.box())
        atom, coordinates = cpasync.make_tiled_tma_atom(op, tensor, layout, box.box().shape)
        return Mapped(atom, coordinates, tensor)

    @staticmethod
    def of_rows(tensor: cute.Tensor, box: TileShape, rows: tuple[Int32, Int32] | None) -> "Mapped":
        """For loads that find zeros outside the rows [first, end). None is all rows."""
        if rows is None:
            return Mapped.of(tensor, box)
        first, end = rows
        layout = cute.make_layout((end - first, *tensor.shape[1:]), stride=tensor.stride)
        part = Mapped.of(cute.make_tensor(cute.domain_offset((first, 0, 0, 0), tensor).iterator, layout), box)
        return Mapped(part.atom, cute.domain_offset((-first, 0, 0, 0), part.coordinates), tensor)

    def initialise(self) -> None:
        """Fetch the map now, so that the first copy does not wait for it."""
        cpasync.prefetch_descriptor(self.atom)

    def entry(self, place: Place) -> Int32:
        return batch_entry(self.tensor.shape[3], place.sequence)

    def partition(
        self, tile: cute.Tensor, shape: TileShape, place: Place, page: Int32 | None = None
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """Rows of a tile of this shape, and their place in the tensor, each as (box, panels)."""
        rows, columns = (cute.size(tile, mode=[mode]) for mode in range(2))
        box = shape._replace(rows=rows).box()
        axes, panels = (
            cute.rank(box),
            cute.make_layout(columns // shape.panel, stride=shape.offset(0, shape.panel)),
        )
        entry = self.coordinates[
            None, None, None if shape.pack > 1 else place.head, self.entry(place) if page is None else page
        ]
        corner = cute.domain_offset((place.row, place.column, place.head)[:axes], entry)
        far = cute.local_tile(corner, box.shape, (0, None, 0)[:axes])
        near = cute.make_tensor(tile.iterator, cute.append(box, panels))
        return cpasync.tma_partition(
            self.atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, axes) for x in (near, far))
        )


class Stream(Channel):
    """A channel whose stages are tiles of one tensor, loaded by TMA.

    A NaN in a row that does not count would survive a weight of 0. A dense kernel's tensor map leaves such
    rows out, and TMA fills in zeros. Each ragged sequence has its own, at either end: with `zero_tail`, the
    loader clears them.
    """

    def __init__(
        self,
        smem: Any,
        source: Mapped,
        shape: TileShape,
        buffer: cute.Pointer,
        stages: int,
        consumer_warps: int,
        zero_tail: bool = False,
    ) -> None:
        super().__init__(smem, stages, consumer_warps)
        self.source, self.shape, self.buffer, self._zero_tail = source, shape, buffer, zero_tail
        self.tiles = shape.at(buffer, stages)
        self.corner: tuple[Int32, Int32] | None = None  # of this CTA's part, if a pair shares each tile
        # A tile that the loader edits lands on a barrier of its own.
        self._landed, self._landings = smem.allocate_array(Int64, 1), variables(Int32, 1, 0)

    def initialise(self) -> None:
        super().initialise()
        self.source.initialise()
        cute.arch.mbarrier_init(self._landed, 1)

    @property
    def tile(self) -> cute.Tensor:
        return self.tiles[None, None, self.stage]

    def look_ahead(self, place: Place) -> None:
        """Says which block comes after the one that is loaded next. It need not exist."""

    @at_caller
    def load(self, place: Place, rider: "Rider | None" = None) -> None:
        """For a whole warp. A rider's bytes complete together with the tile's."""
        if self.corner:
            place = place.below(self.corner[0])._replace(column=self.corner[1])
        self.acquire()
        if self._zero_tail:
            _load_maybe_partial(self, place, rider)
        else:
            self.copy(place, rider, self.full)
            self.advance()

    def copy(self, place: Place, rider: "Rider | None", barrier: cute.Pointer) -> None:
        shape = self.shape
        size = shape.positions * shape.pack * shape.columns * shape.itemsize + (rider.size if rider else 0)
        near, far = self.source.partition(self.tile, shape, place)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)
            if rider:
                rider.copy(self.stage, barrier)
        self.copy_panels(far, near, barrier)

    @cute.jit
    def copy_panels(self, far: cute.Tensor, near: cute.Tensor, barrier: cute.Pointer) -> None:
        # Unrolled, the coordinates of a loader's copies would spill from the uniform registers.
        for panel in cutlass.range(self.shape.panels, unroll=1):
            cute.copy(self.source.atom, far[None, panel], near[None, panel], tma_bar_ptr=barrier)

    @at_caller
    def load_negated(self, place: Place) -> None:
        self.acquire()
        self.copy_and_edit(place, None, lambda: _negate(self))

    def copy_and_edit(self, place: Place, rider: "Rider | None", edit: Callable[[], None]) -> None:
        self.copy(place, rider, self._landed)
        cute.arch.mbarrier_wait(self._landed, self._landings[0] & 1)
        self._landings[0] += 1
        edit()
        cute.arch.fence_view_async_shared()
        self.publish()


@cute.jit
def _negate(stream: Stream) -> None:
    """For a stream of one stage."""
    count = stream.shape.size * stream.shape.itemsize // 4
    words = cute.make_tensor(cute.recast_ptr(stream.buffer, dtype=Uint32), cute.make_layout(count))
    for index in cutlass.range(cute.arch.lane_idx(), count, WARP_SIZE, unroll=1):
        words[index] ^= Uint32(_SIGN_BITS[stream.shape.itemsize])


@cute.jit
def _load_maybe_partial(stream: Stream, place: Place, rider: Any) -> None:
    if (place.rows < stream.shape.rows) | (place.skipped > 0):
        stream.copy_and_edit(place, rider, partial(_zero_tails, stream, place))
    else:
        stream.copy(place, rider, stream.full)
        stream.advance()


@cute.jit
def _zero_tails(stream: Stream, place: Place) -> None:
    """The swizzle keeps each 16 bytes in their row, so in a panel a run of rows is one span."""
    shape, zeros = stream.shape, variables(Int32, VECTOR_BYTES // 4, 0)
    per_row = shape.panel // shape.vector
    layout = cute.make_layout((cute.size(zeros), shape.rows * per_row, shape.panels, stream.stages))
    vectors = cute.make_tensor(cute.recast_ptr(stream.buffer, dtype=Int32), layout)
    first = greatest(place.skipped, 0)
    kept = greatest(least(place.rows, shape.rows) - first, 0)
    for index in cutlass.range(cute.arch.lane_idx(), (shape.rows - kept) * per_row, WARP_SIZE, unroll=1):
        vector = select(quotient(index, per_row) < first, index, index + kept * per_row)
        for panel in cutlass.range_constexpr(shape.panels):
            cute.autovec_copy(zeros, vectors[None, vector, panel, stream.stage])


class Rider(Record):
    """A contiguous piece of global memory that travels with a tile, into a buffer with the same stages."""

    def __init__(self, source: cute.Tensor, stages: cute.Tensor) -> None:
        self._source, self._stages = source, stages
        self.size = cute.size(source) * source.element_type.width // 8

    def copy(self, stage: Int32, barrier: cute.Pointer) -> None:
        target = self._stages[None, stage].iterator
        cute.arch.inline_ptx(
            "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes "
            f"[{{$r0}}], [{{$r1}}], {self.size}, [{{$r2}}];",
            read_only_args=[target.toint(), self._source.iterator.toint(), barrier.toint()],
        )


class Riders(Channel):
    """For riders that travel alone."""

    @at_caller
    def load(self, place: Place, rider: Rider) -> None:
        self.acquire()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full, rider.size)
            rider.copy(self.stage, self.full)
        self.advance()


def part(
    tile: cute.Tensor, rows: int, row_index: Int32, columns: int, column_index: Int32 = 0
) -> cute.Tensor:
    return cute.local_tile(tile, (rows, columns), (row_index, column_index))


@at_caller
def store_slab(target: Mapped, slab: cute.Tensor, shape: TileShape, place: Place, ragged: bool) -> None:
    """A warp sends the rows that it has just written to a tile of this shape. `wait_for_slabs` frees them."""
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
    send_slab(target, slab, shape, place, ragged)


@at_caller
def send_slab(target: Mapped, slab: cute.Tensor, shape: TileShape, place: Place, ragged: bool) -> None:
    if ragged:
        _store_maybe_partial(_Slab(target, slab, shape), place)
    else:
        _store_whole(_Slab(target, slab, shape), place)


@at_caller
def wait_for_slabs() -> None:
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


class _Slab(Record):
    def __init__(self, target: Mapped, tile: cute.Tensor, shape: TileShape) -> None:
        self.target, self.tile, self.shape = target, tile, shape
        self.rows, self.columns = (cute.size(tile, mode=[mode]) for mode in range(2))


def _store_whole(slab: _Slab, place: Place) -> None:
    near, far = slab.target.partition(slab.tile, slab.shape, place)
    with cute.arch.elect_one():
        for panel in range(slab.columns // slab.shape.panel):
            cute.copy(slab.target.atom, near[None, panel], far[None, panel])
        cute.arch.cp_async_bulk_commit_group()


@cute.jit
def _store_maybe_partial(slab: _Slab, place: Place) -> None:
    """TMA would write past the end of the sequence, so the lanes copy a partial slab themselves."""
    pack = slab.shape.pack
    if place.rows >= slab.rows // pack:
        _store_whole(slab, place)
    else:
        entry, per_row = (
            slab.target.tensor[None, None, None, slab.target.entry(place)],
            slab.columns // VECTOR,
        )
        vectors = greatest(place.rows, 0) * (pack * per_row)
        for vector in cutlass.range(cute.arch.lane_idx(), vectors, WARP_SIZE, unroll=1):
            row = quotient(vector, per_row)
            piece, position = vector - row * per_row, quotient(row, pack)
            far_piece = quotient(place.column, VECTOR) + piece
            if far_piece * VECTOR < entry.shape[1]:
                values = cute.make_rmem_tensor(VECTOR, entry.element_type)
                cute.autovec_copy(cute.local_tile(slab.tile[row, None], (VECTOR,), (piece,)), values)
                far = entry[place.row + position, None, place.head + row - position * pack]
                cute.autovec_copy(values, cute.local_tile(far, (VECTOR,), (far_piece,)))
