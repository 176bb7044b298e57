"""Attention's forward on Hopper. The pipeline is FlashAttention-3's (Shah et al., 2024).

    role       warps                 takes              gives
    schedule   1                     the plan           tiles
    load       1                     tiles              q, k, v (TMA)
    convert    2, for an FP8 cache   k, v as loaded     k, v as the MMAs want them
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
from warploom.kernels.common.combine import combine_splits
from warploom.kernels.common.inputs import Inputs, InputShapes
from warploom.kernels.common.loads import load_forward
from warploom.kernels.common.mask import apply_mask
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.plan import plan_forward
from warploom.kernels.common.precise import make_softmax, output_part
from warploom.kernels.common.results import ResultRow, Tensors, clear_if, logits_of
from warploom.kernels.common.schedule import Scheduler, Tile, Work, key_blocks
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import Record, at_caller, pin, quotient, select, warp_index
from warploom.kernels.hopper import mma
from warploom.kernels.hopper.output import make_output
from warploom.kernels.spec import KernelSpec

_LOAD_WARP, _SCHEDULE_WARP, _FIRST_CONVERTER = range(3)
_FIRST_TURN_BARRIER, _FIRST_GROUP_BARRIER = 1, 4


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, config = spec, spec.config
        panel = tma.panel_width(spec.qk_dim, spec.v_dim)
        self.inputs = q, k, v = InputShapes.of(spec, None if spec.serving else panel)
        self.out = TileShape(config.tile_q, spec.v_dim, panel)
        self.warpgroups, self.converters = config.tile_q // mma.ROWS, 2 * spec.fp8_cache
        # With a buffer of its own for the output, the next Q loads while this tile finishes.
        both_fit = tuning.fits(q.size + self.out.size + config.stages * (k.size + v.size))
        self.out_over_q = not (spec.serving or both_fit)

    @property
    def registers(self) -> tuple[int, int]:
        """Of each warpgroup that attends, and of the first, which serves them."""
        if self.warpgroups == 3:
            return 160, 32
        return (232, 40) if self.spec.serving else (240, 24)


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, tensors: Tensors, options: Options, work: Work) -> None:
        self.shapes, self.tensors, self.options = shapes, tensors, options
        self.spec = spec = shapes.spec
        smem, dtype, consumers = SmemAllocator(), element_type(spec), shapes.warpgroups * mma.WARPS
        q = tma.allocate(smem, dtype, max(shapes.inputs.q.size, shapes.out.size * shapes.out_over_q))
        if not spec.serving:
            self.out = q if shapes.out_over_q else tma.allocate(smem, dtype, shapes.out.size)
        self.inputs = Inputs(smem, spec, shapes.inputs, tensors.sources, q, consumers, shapes.converters)
        self.q, self.k, self.v = self.inputs.operands
        self.tiles = Scheduler(smem, spec, work, consumers + shapes.converters + 1)


class Operands(Record):
    def __init__(self, pipe: Pipeline, group: Int32) -> None:
        self.q = Operand.of(pipe.q.buffer, pipe.q.shape).part(mma.ROWS, group).hoisted()
        self.k = Operand.of(pipe.k.buffer, pipe.k.shape).hoisted()
        self.v = Operand.of(pipe.v.buffer, pipe.v.shape, is_transposed=not pipe.spec.transposes_v).hoisted()


class Turn(Record):
    """A warpgroup's turn at the tensor cores. One that is alone never waits."""

    def __init__(self, group: Int32, groups: int) -> None:
        self._shared = groups > 1
        self._mine = NamedBarrier(_FIRST_TURN_BARRIER + group, 2 * mma.WARPS)
        self._next = NamedBarrier(
            _FIRST_TURN_BARRIER + select(group + 1 < groups, group + 1, 0), 2 * mma.WARPS
        )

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
        self.blocks, self.turn = key_blocks(spec, pipe.options, tile), Turn(group, pipe.shapes.warpgroups)
        self.scores = mma.accumulator(spec.config.tile_k, group * mma.ROWS).packed(spec.pack)
        self.out = make_output(spec, group * mma.ROWS)
        self.softmax = make_softmax(logits_of(spec, pipe.options, pipe.tensors, tile), self.scores.height)
        self.slope = self.softmax.logits.slopes(tile.sequence, tile.head, self.scores)

    @cute.jit
    def run(self) -> None:
        pipe, blocks = self.pipe, self.blocks
        self.out.sum.values.fill(0.0)
        pipe.q.wait()
        if blocks.count > 0:
            self.first_step()
            for step in cutlass.range(1, blocks.edges, unroll=1):
                self.step(blocks.edges_first(step), masked=True)
            for step in cutlass.range(cutlass.max(blocks.edges, 1), blocks.count, unroll=1):
                self.step(blocks.edges_first(step), masked=False)
            self.done_with_q()
            self.start_output()
            self.out.wait()
            pipe.v.release()
        else:
            self.done_with_q()
        self.finish()

    def first_step(self) -> None:
        self.pipe.k.wait()
        self.start_scores()
        mma.wait(self.scores)
        self.pipe.k.release()
        self.weigh(self.blocks.edges_first(0), masked=self.blocks.edges > 0)
        self.out.take_weights(self.scores)
        self.pipe.v.wait()

    def step(self, block: Int32, masked: bool) -> None:
        pipe = self.pipe
        pipe.k.wait()
        self.turn.wait()
        self.start_scores()
        self.start_output()
        self.turn.pass_on()
        mma.wait(self.scores, pending=1)
        pipe.k.release()
        self.weigh(block, masked)
        # The wait for the next V ends a basic block. Without that, ptxas waits for the output too early,
        # before most of the exponentials.
        pin(self.scores.values)
        values = pipe.v.hold()
        pipe.v.wait()
        self.out.wait()
        values.release()
        self.out.take_weights(self.scores)
        self.softmax.rescale(self.out.sum)

    @at_caller
    def start_scores(self) -> None:
        mma.multiply(self.scores, self.operands.q, self.operands.k.stage(self.pipe.k.stage), accumulate=False)

    @at_caller
    def start_output(self) -> None:
        self.out.start(self.operands.v.stage(self.pipe.v.stage))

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

    def finish(self) -> None:
        pipe, out = self.pipe, self.out.sum
        for index in range(out.height):
            row, values = ResultRow(pipe.spec, pipe.tensors, self.tile, out, index), out.row(index)
            values.store(values.load() * row.finish(self.softmax, pipe.options))
            if pipe.spec.ragged:
                clear_if(~row.used, values)
            if pipe.spec.serving:
                row.store(values, out.first_column, out.run)
        if not pipe.spec.serving:
            self.store()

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
            stager.write(output_part(self.out.sum.values, element_type(pipe.spec), part))
            tma.store_slab(target, rows, shapes.out.panel, place, pipe.spec.ragged)
        if shapes.out_over_q:
            tma.wait_for_slabs()
            pipe.q.release()


@cute.jit
def attend(pipe: Pipeline, group: Int32) -> None:
    if group == pipe.shapes.warpgroups - 1:
        Turn(group, pipe.shapes.warpgroups).pass_on()
    operands, tile = Operands(pipe, group), pipe.tiles.next()
    while tile.exists:
        Attention(pipe, operands, tile, group).run()
        tile = pipe.tiles.next()
    if cutlass.const_expr(not (pipe.shapes.out_over_q or pipe.spec.serving)):
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.kernel
def forward(shapes: Constexpr, tensors: Tensors, options: Options, work: Work) -> None:
    pipe = Pipeline(shapes, tensors, options, work)
    initialise_together(*pipe.inputs.channels, pipe.tiles)
    warp = warp_index()
    if warp < mma.WARPS:
        if cutlass.const_expr(shapes.warpgroups > 1):  # or else there are registers enough for all
            cute.arch.setmaxregister_decrease(shapes.registers[1])
        if warp == _LOAD_WARP:
            load_forward(pipe.tiles, options, tensors.serving, *pipe.inputs.loaded)
        if warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        if cutlass.const_expr(shapes.converters > 0):
            if warp >= _FIRST_CONVERTER:
                pipe.inputs.convert(pipe.tiles, options, warp - _FIRST_CONVERTER)
    else:
        if cutlass.const_expr(shapes.warpgroups > 1):
            cute.arch.setmaxregister_increase(shapes.registers[0])
        attend(pipe, quotient(warp, mma.WARPS) - 1)


def launch(spec: KernelSpec, call: Call, plan: cute.Tensor | None, stream: CUstream) -> None:
    shapes, work = Shapes(spec), Work.of(spec, call, plan)
    plan_forward(spec, call, plan, stream)
    tensors = Tensors.of(spec, call, shapes.inputs, shapes.out._replace(rows=mma.WARP_ROWS))
    forward(shapes, tensors, call.options, work).launch(
        grid=work.grid(spec, call.sm_count),
        block=[(shapes.warpgroups + 1) * mma.THREADS, 1, 1],
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=not spec.static_schedule,
    )
    combine_splits(spec, call, stream)
