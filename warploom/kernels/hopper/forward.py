"""Attention's forward on Hopper. The pipeline is FlashAttention-3's (Shah et al., 2024).

    role       warps                 takes              gives
    schedule   1                     the plan           tiles
    load       1                     tiles              q, k, v (TMA)
    attend     4 for each 64 rows    tiles, q, k, v     out (TMA), lse

The warpgroups that attend take turns at the tensor cores, so that one's softmax runs under another's
MMAs. Within each, the softmax of a block runs under the product of the block before with V.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels import tuning
from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, Options, element_type
from warploom.kernels.common.channel import NamedBarrier, initialise_together
from warploom.kernels.common.loads import load_forward
from warploom.kernels.common.mask import apply_mask
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.plan import plan_forward
from warploom.kernels.common.precise import make_softmax, output_part
from warploom.kernels.common.results import Tensors, clear_if, finish_row
from warploom.kernels.common.schedule import Scheduler, Tile, Work, key_blocks
from warploom.kernels.common.softmax import Logits
from warploom.kernels.common.tma import Stream, TileShape
from warploom.kernels.common.tracing import Record, at_caller, pin, quotient, select, warp_index
from warploom.kernels.hopper import mma
from warploom.kernels.spec import KernelSpec

# For each number of warpgroups that attend: their registers, and those of the first, which serves them.
_REGISTERS = {2: (240, 24), 3: (160, 32)}
_LOAD_WARP, _SCHEDULE_WARP = 0, 1
_FIRST_TURN_BARRIER, _FIRST_GROUP_BARRIER = 1, 4


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        tile_q, tile_k, stages = spec.config.tile_q, spec.config.tile_k, spec.config.stages
        panel = tma.panel_width(spec.qk_dim, spec.v_dim)
        self.q, self.out = TileShape(tile_q, spec.qk_dim, panel), TileShape(tile_q, spec.v_dim, panel)
        self.k, self.v = TileShape(tile_k, spec.qk_dim, panel), TileShape(tile_k, spec.v_dim, panel)
        self.warpgroups = tile_q // mma.ROWS
        # With a buffer of its own for the output, the next Q loads while this tile finishes.
        self.out_over_q = not tuning.fits(self.q.size + self.out.size + stages * (self.k.size + self.v.size))


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, tensors: Tensors, options: Options, work: Work) -> None:
        self.shapes, self.tensors, self.options = shapes, tensors, options
        self.spec = spec = shapes.spec
        smem, dtype, stages = SmemAllocator(), element_type(spec), spec.config.stages
        q = tma.allocate(smem, dtype, max(shapes.q.size, shapes.out.size * shapes.out_over_q))
        k, v = (tma.allocate(smem, dtype, stages * shape.size) for shape in (shapes.k, shapes.v))
        self.out = q if shapes.out_over_q else tma.allocate(smem, dtype, shapes.out.size)
        consumers = shapes.warpgroups * mma.WARPS
        self.q = Stream(smem, tensors.q, shapes.q, q, 1, consumers)
        self.k = Stream(smem, tensors.k, shapes.k, k, stages, consumers)
        # Spare rows of Q and K reach only scores that a select drops.
        self.v = Stream(smem, tensors.v, shapes.v, v, stages, consumers, scrub=spec.ragged)
        self.tiles = Scheduler(smem, spec, work, consumers + 1)


class Operands(Record):
    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        self.q = Operand.of(pipe.q.buffer, pipe.q.shape).part(mma.ROWS, group).hoisted()
        self.k = Operand.of(pipe.k.buffer, pipe.k.shape).hoisted()
        self.v = Operand.of(pipe.v.buffer, pipe.v.shape, is_transposed=True).hoisted()


class Attention(Record):
    """One warpgroup's 64 rows of a tile."""

    def __init__(self, pipe: Pipeline, operands: Operands, tile: Tile, group: Int32) -> None:
        self.pipe, self.operands, self.tile, self.group = pipe, operands, tile, group
        spec, groups = pipe.spec, pipe.shapes.warpgroups
        self.blocks = key_blocks(spec, pipe.options, tile)
        self.scores = mma.accumulator(spec.config.tile_k, group * mma.ROWS)
        self.weights = cute.make_rmem_tensor_like(self.scores.values, element_type(spec))
        self.out = mma.accumulator(spec.v_dim, group * mma.ROWS)
        self.softmax = make_softmax(Logits(spec, pipe.options), self.scores.height)
        self.slope = self.softmax.logits.slope(tile.sequence, tile.head)
        self.my_turn = NamedBarrier(_FIRST_TURN_BARRIER + group, 2 * mma.WARPS)
        self.next_turn = NamedBarrier(
            _FIRST_TURN_BARRIER + select(group + 1 < groups, group + 1, 0), 2 * mma.WARPS
        )

    @cute.jit
    def run(self) -> None:
        pipe, blocks = self.pipe, self.blocks
        self.out.values.fill(0.0)
        pipe.q.wait()
        if blocks.count > 0:
            self.first_step()
            for step in cutlass.range(1, blocks.edges, unroll=1):
                self.step(blocks.edges_first(step), masked=True)
            for step in cutlass.range(cutlass.max(blocks.edges, 1), blocks.count, unroll=1):
                self.step(blocks.edges_first(step), masked=False)
            self.done_with_q()
            self.start_output()
            mma.wait(self.out)
            pipe.v.release()
        else:
            self.done_with_q()
        self.normalise()
        self.store()

    def first_step(self) -> None:
        self.pipe.k.wait()
        self.start_scores()
        mma.wait(self.scores)
        self.pipe.k.release()
        self.weigh(self.blocks.edges_first(0), masked=self.blocks.edges > 0)
        self.weights.store(self.scores.values.load().to(self.weights.element_type))
        self.pipe.v.wait()

    def step(self, block: Int32, masked: bool) -> None:
        pipe = self.pipe
        pipe.k.wait()
        self.my_turn.wait()
        self.start_scores()
        self.start_output()
        self.next_turn.arrive()
        mma.wait(self.scores, pending=1)
        pipe.k.release()
        self.weigh(block, masked)
        # The wait for the next V ends a basic block. Without that, ptxas waits for the output too early,
        # before most of the exponentials.
        pin(self.scores.values)
        values = pipe.v.hold()
        pipe.v.wait()
        mma.wait(self.out)
        values.release()
        self.weights.store(self.scores.values.load().to(self.weights.element_type))
        self.softmax.rescale(self.out)

    @at_caller
    def start_scores(self) -> None:
        mma.multiply(self.scores, self.operands.q, self.operands.k.stage(self.pipe.k.stage), accumulate=False)

    @at_caller
    def start_output(self) -> None:
        mma.multiply(self.out, self.weights, self.operands.v.stage(self.pipe.v.stage), accumulate=True)

    @cute.jit
    def weigh(self, block: Int32, masked: Any) -> None:
        spec, tile, first_key = self.pipe.spec, self.tile, block * self.pipe.spec.config.tile_k
        self.softmax.logits.transform(self.scores, self.slope, tile.corner_distance(spec, first_key))
        if masked:
            apply_mask(self.scores, tile.band(spec, self.pipe.options), tile.first_row, first_key)
        self.softmax.update(self.scores, first_key)

    def done_with_q(self) -> None:
        if not self.pipe.shapes.out_over_q:
            self.pipe.q.release()

    def normalise(self) -> None:
        pipe, out, tile = self.pipe, self.out, self.tile
        for index, offset in enumerate(out.row_offsets):
            factor, values = (
                finish_row(self.softmax, out, index, tile, pipe.options, pipe.tensors),
                out.row(index),
            )
            values.store(values.load() * factor)
            if pipe.spec.ragged:
                clear_if(tile.first_row + out.first_row + offset >= tile.length, values)

    def store(self) -> None:
        pipe, shapes, slab = self.pipe, self.pipe.shapes, warp_index() - mma.WARPS
        stager = mma.Stager(pipe.out, shapes.out, self.group * mma.ROWS)
        rows = tma.part(shapes.out.at(pipe.out)[None, None, 0], mma.WARP_ROWS, slab, shapes.out.columns)
        place = self.tile.result_place(slab * mma.WARP_ROWS)
        for part, target in enumerate(pipe.tensors.outputs):
            if shapes.out_over_q and part == 0:
                NamedBarrier(_FIRST_GROUP_BARRIER + self.group, mma.WARPS).wait()  # its MMAs have all read Q
            else:
                tma.wait_for_slabs()
            stager.write(output_part(self.out.values, element_type(pipe.spec), part))
            tma.store_slab(target, rows, shapes.out.panel, place, pipe.spec.ragged)
        if shapes.out_over_q:
            tma.wait_for_slabs()
            pipe.q.release()


@cute.jit
def attend(pipe: Pipeline, group: Int32) -> None:
    if group == pipe.shapes.warpgroups - 1:
        NamedBarrier(_FIRST_TURN_BARRIER, 2 * mma.WARPS).arrive()
    operands, tile = Operands(pipe, group), pipe.tiles.next()
    while tile.exists:
        Attention(pipe, operands, tile, group).run()
        tile = pipe.tiles.next()
    if cutlass.const_expr(not pipe.shapes.out_over_q):
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.kernel
def forward(shapes: Constexpr, tensors: Tensors, options: Options, work: Work) -> None:
    pipe = Pipeline(shapes, tensors, options, work)
    initialise_together(pipe.q, pipe.k, pipe.v, pipe.tiles)
    attend_registers, serve_registers = _REGISTERS[pipe.shapes.warpgroups]
    warp = warp_index()
    if warp < mma.WARPS:
        cute.arch.setmaxregister_decrease(serve_registers)
        if warp == _LOAD_WARP:
            load_forward(pipe.tiles, options, pipe.q, pipe.k, pipe.v)
        if warp == _SCHEDULE_WARP:
            pipe.tiles.run()
    else:
        cute.arch.setmaxregister_increase(attend_registers)
        attend(pipe, quotient(warp, mma.WARPS) - 1)


def launch(spec: KernelSpec, call: Call, plan: cute.Tensor | None, stream: CUstream) -> None:
    shapes, work = Shapes(spec), Work.of(spec, call, plan)
    plan_forward(spec, call, plan, stream)
    tensors = Tensors.of(call, shapes.q, shapes.k, shapes.v, shapes.out._replace(rows=mma.WARP_ROWS))
    forward(shapes, tensors, call.options, work).launch(
        grid=work.grid(spec, call.sm_count),
        block=[(shapes.warpgroups + 1) * mma.THREADS, 1, 1],
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=not spec.static_schedule,
    )
