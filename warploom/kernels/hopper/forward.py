"""Attention's forward on Hopper. The pipeline is FlashAttention-3's (Shah et al., 2024).

    role               warps                 takes              gives
    schedule           1                     the plan           tiles
    load (producer)    1                     tiles              q, k, v (TMA)
    load values        1, for pages          tiles              v, in the first loader's place
    convert            2, for an FP8 cache   k, v as loaded     k, v as the MMAs want them
    attend (consumer)  4 for each 64 rows    tiles, q, k, v     out, lse

The consumer warpgroups ping-pong at the tensor cores, so that one's softmax runs under another's MMAs.
Within each, the softmax of a block runs under the product of the block before with V.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, element_type
from warploom.kernels.common.cells import launch_packer
from warploom.kernels.common.channel import NamedBarrier, initialise_together
from warploom.kernels.common.combine import combine_splits
from warploom.kernels.common.epilogue import Outputs, ResultRow, clear_if
from warploom.kernels.common.inputs import Inputs, InputShapes, Sources
from warploom.kernels.common.loads import load_forward, load_values
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.order import Work
from warploom.kernels.common.plan import launch_planner
from warploom.kernels.common.precise import make_softmax
from warploom.kernels.common.schedule import Scheduler
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import Record, at_caller, pin, quotient, select, warp_index
from warploom.kernels.hopper import mma
from warploom.kernels.hopper.epilogue import DirectEpilogue, TmaEpilogue
from warploom.kernels.hopper.output import RoundedSums, SumsByMma, make_output, ones_shape, write_ones
from warploom.kernels.spec import KernelSpec

_LOAD_WARP, _SCHEDULE_WARP, _FIRST_SPARE_WARP = range(3)
_FIRST_PING_PONG_BARRIER = 1


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling, config = spec, Tiling.of(spec), spec.config
        self.warpgroups, self.converters = config.tile_q // mma.ROWS, 2 * spec.fp8_cache
        self.loaders = 2 if spec.page_rows and not self.converters else 1
        self.out = TileShape(
            config.tile_q, spec.v_dim, tma.panel_width(spec.qk_dim, spec.v_dim), pack=spec.pack
        )
        self.inputs = q, k, v = InputShapes.of(spec, None if spec.serving else self.out.panel)
        self.epilogue = DirectEpilogue if spec.serving else TmaEpilogue
        # With a buffer of its own for the output, the next Q loads while this tile finishes.
        taken = q.size + self.out.size + config.stages * (k.size + v.size)
        both_fit, ones = spec.chip.fits(taken), ones_shape(spec)
        wants_ones = spec.precise and not spec.dropout and spec.v_dim <= 64
        self.ones = ones if wants_ones and spec.chip.fits(taken + ones.size) else None
        self.out_over_q = self.epilogue is TmaEpilogue and not both_fit
        # Of each consumer warpgroup, and of the producers' one.
        self.registers = (
            (160, 32) if self.warpgroups == 3 else (232, 40) if spec.serving or spec.listed else (240, 24)
        )


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, sources: Sources, outputs: Outputs, work: Work) -> None:
        self.spec, self.shapes, self.options = shapes.spec, shapes, work.options
        self.sources, self.outputs = sources, outputs
        smem, dtype, consumers = SmemAllocator(), element_type(self.spec), shapes.warpgroups * mma.WARPS
        q = tma.allocate(smem, dtype, max(shapes.inputs.q.size, shapes.out.size * shapes.out_over_q))
        self.ones = shapes.ones and tma.allocate(smem, dtype, shapes.ones.size)
        self.epilogue = shapes.epilogue(
            smem, self.spec, shapes.out, outputs, q if shapes.out_over_q else None
        )
        self.inputs = Inputs(smem, self.spec, shapes.inputs, sources, q, consumers, shapes.converters)
        self.q, self.k, self.v = self.inputs.operands
        self.tiles = Scheduler(smem, shapes.tiling, work, consumers + shapes.converters + shapes.loaders)


class Operands(Record):
    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        self.q = Operand.of(pipe.q.buffer, pipe.q.shape).part(mma.ROWS, group).hoisted()
        self.k = Operand.of(pipe.k.buffer, pipe.k.shape).hoisted()
        self.v = Operand.of(pipe.v.buffer, pipe.v.shape, is_transposed=not pipe.spec.transposes_v).hoisted()
        self.ones = pipe.shapes.ones and Operand.of(pipe.ones, pipe.shapes.ones).hoisted()


class PingPong(Record):
    """Gives the tensor cores to one warpgroup after another. One that is alone never waits."""

    def __init__(self, group: Int32, groups: int) -> None:
        self._shared, following = groups > 1, select(group + 1 < groups, group + 1, 0)
        self._mine = NamedBarrier(_FIRST_PING_PONG_BARRIER + group, 2 * mma.WARPS)
        self._next = NamedBarrier(_FIRST_PING_PONG_BARRIER + following, 2 * mma.WARPS)

    @at_caller
    def wait(self) -> None:
        if self._shared:
            self._mine.wait()

    @at_caller
    def pass_on(self) -> None:
        if self._shared:
            self._next.arrive()


class Attention(Record):
    """One warpgroup's 64 rows of a tile."""

    def __init__(self, pipe: Pipeline, operands: Operands, tile: Tile, group: Int32) -> None:
        self.pipe, self.operands, self.tile, self.group = pipe, operands, tile, group
        spec = pipe.spec
        self.walk, self.ping_pong = pipe.tiles.walk(tile), PingPong(group, pipe.shapes.warpgroups)
        self.scores = mma.accumulator(spec.config.tile_k, group * mma.ROWS).pack_gqa(spec.pack)
        self.out = make_output(spec, group * mma.ROWS)
        self.online = make_softmax(pipe.sources.chain(spec, pipe.options, tile), self.scores.height)
        self.sums = (
            RoundedSums(self.online) if operands.ones is None else SumsByMma(self.online, operands.ones)
        )
        self.chain = self.online.chain.at(tile, tile.head, self.scores.head_offsets)

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        self.out.sum.values.fill(0.0)
        pipe.q.wait()
        if self.walk.count > 0:
            self.first_step()
            self.walk.visit(self.step, skip=1)
            self.done_with_q()
            self.sums.start(self.out.weights)
            self.start_output()
            self.out.wait()
            self.sums.finish()
            pipe.v.release()
        else:
            self.done_with_q()
        self.finish()

    def first_step(self) -> None:
        self.pipe.k.wait()
        self.start_scores()
        mma.wait(self.scores)
        self.pipe.k.release()
        self.softmax(self.walk.block(0), self.walk.needs_mask(0))
        self.out.take_weights(self.scores)
        self.pipe.v.wait()

    def step(self, block: Int32, masked: bool) -> None:
        pipe = self.pipe
        pipe.k.wait()
        self.ping_pong.wait()
        self.sums.start(self.out.weights)
        self.start_scores()
        self.start_output()
        self.ping_pong.pass_on()
        mma.wait(self.scores, pending=1)
        self.sums.finish()
        pipe.k.release()
        self.softmax(block, masked)
        # The wait for the next V ends a basic block. Without that, ptxas waits for the output too early,
        # before most of the exponentials.
        pin(self.scores.values)
        values = pipe.v.hold()
        pipe.v.wait()
        self.out.wait()
        values.release()
        self.out.take_weights(self.scores)
        self.online.rescale(self.out.sum)

    @at_caller
    def start_scores(self) -> None:
        mma.multiply(self.scores, self.operands.q, self.operands.k.stage(self.pipe.k.stage), accumulate=False)

    @at_caller
    def start_output(self) -> None:
        self.out.start(self.operands.v.stage(self.pipe.v.stage))

    @cute.jit
    def softmax(self, block: Int32, masked: Any) -> None:
        first_key = self.walk.first_column(block)
        self.chain.apply(self.scores, first_key, masked)
        if masked:
            self.walk.mask(self.scores, block, self.tile.head)
        self.online.update(self.scores, first_key)
        self.chain.drop(self.scores, first_key)

    def done_with_q(self) -> None:
        if not self.pipe.shapes.out_over_q:
            self.pipe.q.release()

    def finish(self) -> None:
        pipe, out = self.pipe, self.out.sum
        for index in range(out.height):
            row, values = ResultRow(pipe.spec, pipe.outputs, self.tile, out, index), out.row(index)
            values.store(values.load() * row.finish(self.online, pipe.options, pipe.sources.descales))
            if pipe.spec.ragged:
                clear_if(~row.used, values)
            pipe.epilogue.store_row(row, out, index)
        pipe.epilogue.store_tile(self.tile, out, self.group)
        if pipe.shapes.out_over_q:
            pipe.q.release()


@cute.jit
def attend(pipe: Pipeline, group: Int32) -> None:
    if group == pipe.shapes.warpgroups - 1:
        PingPong(group, pipe.shapes.warpgroups).pass_on()
    operands, tile = Operands(pipe, group), pipe.tiles.next()
    while tile.exists:
        Attention(pipe, operands, tile, group).run()
        tile = pipe.tiles.next()
    pipe.epilogue.drain()


@cute.kernel
def forward(shapes: Constexpr, sources: Sources, outputs: Outputs, work: Work) -> None:
    pipe = Pipeline(shapes, sources, outputs, work)
    if cutlass.const_expr(shapes.ones is not None):
        write_ones(pipe.ones, shapes.ones.size)
    initialise_together(*pipe.inputs.channels, pipe.tiles, *outputs.maps)
    warp = warp_index()
    if warp < mma.WARPS:
        if cutlass.const_expr(shapes.warpgroups > 1):  # or else there are registers enough for all
            cute.arch.setmaxregister_decrease(shapes.registers[1])
        q, k, v = pipe.inputs.loaded
        if warp == _LOAD_WARP:
            load_forward(pipe.tiles, sources.descales, q, k, v if shapes.loaders == 1 else None)
        if cutlass.const_expr(shapes.loaders > 1):
            if warp == _FIRST_SPARE_WARP:
                load_values(pipe.tiles, v)
        if warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        if cutlass.const_expr(shapes.converters > 0):
            if warp >= _FIRST_SPARE_WARP:
                pipe.inputs.convert(pipe.tiles, warp - _FIRST_SPARE_WARP)
    else:
        if cutlass.const_expr(shapes.warpgroups > 1):
            cute.arch.setmaxregister_increase(shapes.registers[0])
        attend(pipe, quotient(warp, mma.WARPS) - 1)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(spec)
    launch_packer(spec, call.options, stream)
    launch_planner(call, {shapes.tiling: call.plan}, stream)
    work, threads = Work.of(shapes.tiling, call, call.plan), (shapes.warpgroups + 1) * mma.THREADS
    outputs = Outputs.of(call, shapes.out._replace(rows=mma.WARP_ROWS))
    forward(shapes, Sources.of(spec, call, shapes.inputs), outputs, work).launch(
        **work.launch_options(shapes.tiling, call.sm_count, threads), stream=stream
    )
    combine_splits(spec, call, stream)
