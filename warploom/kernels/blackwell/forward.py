"""Attention's forward on Blackwell. The pipeline is FlashAttention-4's (Zadouri et al., 2026).

    role       warps           takes                      gives
    schedule   1               the plan                   tiles
    load       1               tiles                      q, k, v (TMA)
    multiply   1               q, k, v, P, O corrected    S = Q K', O += P V
    weigh      4 for each half S                          P, factors, lse
    correct    4               factors, O                 O corrected; at the end, panels of the output
    convert    4, if needed    k, v in FP8                k, v in 16 bits
    store      1               panels                     out (TMA)

A tile has two *halves* of 128 queries, so that one's softmax runs under the other's MMAs. A thread has a
whole row. With the widest heads there is one half, whose scores alternate between the two slots. In a pair of
CTAs each has its own halves, and loads half of K and V.

    tensor memory   | S, slot 0 | S, slot 1 | O, half 0 | O, half 1 |
                    | P |       | P |
"""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.blackwell import mma, tmem
from warploom.kernels.blackwell.cluster import Cluster, Relay, launch_shape
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common import tma
from warploom.kernels.common.call import VECTOR, Call, Options, element_type, itemsize, weight_type
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.combine import combine_splits
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.inputs import Inputs, InputShapes
from warploom.kernels.common.loads import load_forward
from warploom.kernels.common.mask import apply_mask
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.pairs import Pairs, both
from warploom.kernels.common.plan import plan_forward
from warploom.kernels.common.precise import make_softmax, output_part
from warploom.kernels.common.results import ResultRow, Tensors, clear_if, logits_of
from warploom.kernels.common.schedule import Tile, Work, key_blocks
from warploom.kernels.common.softmax import OnlineSoftmax, Slope
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import WARP_SIZE, Record, quotient, warp_index
from warploom.kernels.spec import KernelSpec

# The first warpgroup has a role for each warp, the second corrects, the next weigh, and the last may convert.
_MULTIPLY_WARP, _LOAD_WARP, _SCHEDULE_WARP, _STORE_WARP = range(4)
# For each number of warpgroups: the registers of those that serve, correct and weigh.
_REGISTERS = {3: (96, 128, 240), 4: (56, 72, 192)}
_SLOTS = 2
_SLACK = 8.0  # weights reach at most 2^8, which fp16 holds


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, config = spec, spec.config
        self.inputs = self.q, self.k, self.v = InputShapes.of(spec)
        self.out = TileShape(LANES, *[tma.panel_width(spec.v_dim)] * 2)
        self.halves = self.q.rows // LANES
        self.head = max(config.tile_k - CHUNK, CHUNK)  # keys that meet V while the last are still weighed
        self.depth = _SLOTS // self.halves  # slots for each half
        self.first_converter, self.converters = (2 + self.halves) * tmem.WARPS, tmem.WARPS * spec.widens_v
        self.warps = self.first_converter + self.converters

    def scores_column(self, half: Any, stage: Int32) -> Int32:
        return (half * self.depth + stage) * self.spec.config.tile_k

    def out_column(self, half: int) -> int:
        return _SLOTS * self.spec.config.tile_k + half * self.spec.v_dim


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, tensors: Tensors, options: Options, work: Work) -> None:
        self.spec, self.shapes, self.tensors, self.options = shapes.spec, shapes, tensors, options
        spec, smem, dtype = self.spec, SmemAllocator(), element_type(self.spec)
        q = tma.allocate(smem, dtype, shapes.q.size)
        self.staging = None if spec.serving else tma.allocate(smem, dtype, 2 * shapes.out.size)
        self.inputs = Inputs(smem, spec, shapes.inputs, tensors.sources, q, 1, shapes.converters)
        self.q, self.k, self.v = self.inputs.operands
        self.cluster = cluster = Cluster(spec)
        self.first_row = cluster.rank * shapes.q.rows
        cluster.share(self.q, rows=shapes.q.rows)
        cluster.share(self.k, rows=shapes.k.rows)
        cluster.share(self.v, columns=shapes.v.columns)
        self.panels = Channel(smem, 2, consumer_warps=1, producer_warps=tmem.WARPS)
        # A slot is released once the head of P is in it and O is corrected. Then comes the tail of P.
        self.scores = cluster.from_mmas(smem, shapes.depth, 2 * tmem.WARPS, copies=shapes.halves)
        self.tails = cluster.to_mmas(smem, shapes.depth, tmem.WARPS, copies=shapes.halves)
        self.outputs = cluster.from_mmas(smem, 1, consumer_warps=0, copies=shapes.halves)
        self.factors = Channel(smem, 1, tmem.WARPS, tmem.WARPS, copies=shapes.halves)
        self.row_factors = smem.allocate_tensor(Float32, cute.make_layout((LANES, shapes.halves)))
        self.drained = cluster.from_mmas(smem, 1, consumer_warps=0)
        self.tiles = cluster.scheduler(
            smem, work, shapes.warps - 1 - spec.serving
        )  # serving needs no store warp
        self.memory = tmem.Allocation(smem, cluster)
        self.channels = (
            *self.inputs.channels,
            self.panels,
            self.scores,
            self.tails,
            self.outputs,
            self.factors,
        )

    def each_half(self, channel: Channel) -> list[Channel]:
        return [channel.fork(half) for half in range(self.shapes.halves)]


class Multiplier(Record):
    """The MMAs of one half alternate with the other's. The scores run `depth` blocks ahead of the output."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.issuer = pipe, mma.Issuer(pipe.memory.base(), pipe.cluster.ctas)
        self.q, self.k = (Operand.of(x.buffer, x.shape) for x in (pipe.q, pipe.k))
        self.v = Operand.of(pipe.v.buffer, pipe.v.shape, is_transposed=True)
        self.scores, self.weights = pipe.each_half(pipe.scores), pipe.each_half(pipe.scores)
        self.tails, self.outputs = pipe.each_half(pipe.tails), pipe.each_half(pipe.outputs)

    @cute.jit
    def run(self) -> None:
        pipe, shapes = self.pipe, self.pipe.shapes
        tile = pipe.tiles.next()
        while tile.exists:
            count = key_blocks(pipe.spec, pipe.options, tile).count
            pipe.q.wait()
            if count == 0:
                mma.release(pipe.q)
            for step in cutlass.range(-shapes.depth, count, unroll=1):
                self.issuer.begin_turn(step + shapes.depth)
                for half in cutlass.range_constexpr(shapes.halves):
                    if step >= 0:
                        self.add_values(half, first=step == 0)
                    if step + shapes.depth < count:
                        self.score(half)
                if step + shapes.depth == count - 1:
                    mma.release(pipe.q)
            tile = pipe.tiles.next()
        mma.signal(pipe.drained)

    def score(self, half: int) -> None:
        pipe, slot = self.pipe, self.scores[half]
        if half == 0:
            pipe.k.wait()
        column = pipe.shapes.scores_column(half, slot.stage)
        self.issuer.multiply(column, self.q.part(LANES, half), self.k.stage(pipe.k.stage), accumulate=False)
        mma.publish(slot)
        if half == pipe.shapes.halves - 1:
            mma.release(pipe.k)

    def add_values(self, half: int, first: Any) -> None:
        pipe, shapes, slot = self.pipe, self.pipe.shapes, self.weights[half]
        if half == 0:
            pipe.v.wait()
        mma.reclaim(slot)
        weights = mma.InTensorMemory(shapes.scores_column(half, slot.stage), run=shapes.v.rows)
        add = partial(self.issuer.multiply, shapes.out_column(half), weights, self.v.stage(pipe.v.stage))
        add(accumulate=~first, depth=range(shapes.head))
        tmem.wait(self.tails[half])
        self.tails[half].advance()
        add(accumulate=True, depth=range(shapes.head, shapes.v.rows))
        slot.advance()
        mma.publish(self.outputs[half])
        if half == shapes.halves - 1:
            mma.release(pipe.v)


def multiply(pipe: Pipeline) -> None:
    Multiplier(pipe).run()


def relay(pipe: Pipeline) -> None:
    load_forward(pipe.tiles, pipe.options, None, *map(Relay, pipe.inputs.loaded))


class Weigher(Record):
    """The softmax of one half."""

    def __init__(self, pipe: Pipeline, half: Int32) -> None:
        self.pipe, self.half, self.lanes = pipe, half, pipe.memory.own_lanes()
        self.slot, self.tail, self.factors = (
            each.fork(half) for each in (pipe.scores, pipe.tails, pipe.factors)
        )
        self.scores = tmem.row(pipe.shapes.v.rows, pipe.first_row + half * LANES).packed(pipe.spec.pack)

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            self.weigh_tile(tile)
            tile = pipe.tiles.next()

    @cute.jit
    def weigh_tile(self, tile: Tile) -> None:
        pipe, blocks = self.pipe, key_blocks(self.pipe.spec, self.pipe.options, tile)
        softmax = make_softmax(logits_of(pipe.spec, pipe.options, pipe.tensors, tile), 1, _SLACK)
        slope = softmax.logits.slopes(tile.sequence, tile.head, self.scores)
        for step in cutlass.range(blocks.edges, unroll=1):
            self.step(tile, softmax, slope, blocks.edges_first(step), masked=True)
        for step in cutlass.range(blocks.edges, blocks.count, unroll=1):
            self.step(tile, softmax, slope, blocks.edges_first(step), masked=False)
        self.send(ResultRow(pipe.spec, pipe.tensors, tile, self.scores, 0).finish(softmax, pipe.options))

    def step(self, tile: Tile, softmax: OnlineSoftmax, slope: Slope, block: Int32, masked: bool) -> None:
        spec, scores, first_key = self.pipe.spec, self.scores, block * self.scores.width
        address = self.lanes + self.pipe.shapes.scores_column(self.half, self.slot.stage)
        tmem.wait(self.slot)
        tmem.load(address, scores)
        softmax.logits.transform(scores, slope, tile.corner_distance(spec, first_key))
        if masked:
            apply_mask(scores, tile.band(spec, self.pipe.options), tile.first_row, first_key)
        softmax.raise_maximum(scores, first_key)
        self.send(softmax.decay[0])
        for index, first in enumerate(range(0, scores.width, CHUNK)):
            softmax.exponentiate(scores, range(first, first + CHUNK))
            weights = tmem.rounded(tmem.chunk(scores.values, index), weight_type(spec))
            tmem.store(address + first * itemsize(weights.element_type) // 4, weights)
            if first + CHUNK == self.pipe.shapes.head:
                tmem.finish_stores()
                tmem.release(self.slot)
        tmem.finish_stores()
        tmem.before_signal()
        self.tail.publish()
        softmax.add_up(scores)

    def send(self, factor: Float32) -> None:
        """What the row's output is to be multiplied by: after each block, and once more at the end."""
        self.factors.acquire()
        self.pipe.row_factors[tmem.own_lane(), self.half] = factor
        self.factors.publish()


class Corrector(Record):
    """Rescales O while the softmax goes on, and at the end normalises it."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.lanes = pipe, pipe.memory.own_lanes()
        self.slots, self.outputs, self.factors = map(
            pipe.each_half, (pipe.scores, pipe.outputs, pipe.factors)
        )
        self.stager = None if pipe.spec.serving else mma.Stager(pipe.staging, pipe.shapes.out)

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            count = key_blocks(pipe.spec, pipe.options, tile).count
            for step in cutlass.range(count, unroll=1):
                for half in cutlass.range_constexpr(pipe.shapes.halves):
                    self.correct(half, has_output=step > 0)
            for half in cutlass.range_constexpr(pipe.shapes.halves):
                self.finish(tile, half, has_output=count > 0)
            tmem.finish_loads()
            tile = pipe.tiles.next()
        tmem.before_signal()

    @cute.jit
    def correct(self, half: Constexpr, has_output: Any) -> None:
        decay = self.receive(half, has_output)
        if has_output & cute.arch.vote_any_sync(decay != 1.0):
            for first in cutlass.range(0, self.pipe.spec.v_dim, CHUNK, unroll=1):
                values = self.scaled(half, first, decay).values
                tmem.finish_loads()
                tmem.store(self.lanes + self.pipe.shapes.out_column(half) + first, values)
            tmem.finish_stores()
        tmem.release(self.slots[half])

    @cute.jit
    def finish(self, tile: Tile, half: Constexpr, has_output: Any) -> None:
        pipe, factor = self.pipe, self.receive(half, has_output)
        row = ResultRow(
            pipe.spec,
            pipe.tensors,
            tile,
            tmem.row(CHUNK, pipe.first_row + half * LANES).packed(pipe.spec.pack),
            0,
        )
        unused = ~(has_output & row.used)
        if cutlass.const_expr(pipe.spec.serving):
            for column in cutlass.range(0, pipe.spec.v_dim, CHUNK, unroll=1):
                values = self.scaled(half, column, factor).values
                clear_if(unused, values)
                row.store(values, column, VECTOR)
                cute.arch.sync_warp()  # the next load needs all lanes
        for part in cutlass.range_constexpr(len(pipe.tensors.outputs)):
            for column in cutlass.range(0, pipe.spec.v_dim, pipe.shapes.out.columns, unroll=1):
                self.stage_panel(half, part, column, factor, unused)

    def stage_panel(self, half: int, part: int, column: Int32, factor: Float32, unused: Any) -> None:
        pipe = self.pipe
        pipe.panels.acquire()
        for first in range(0, pipe.shapes.out.columns, CHUNK):
            values = self.scaled(half, column + first, factor).values
            clear_if(unused, values)
            self.stager.write(output_part(values, element_type(pipe.spec), part), first, pipe.panels.stage)
        cute.arch.fence_view_async_shared()
        pipe.panels.publish()

    @cute.jit
    def receive(self, half: Constexpr, has_output: Any) -> Float32:
        """Wait for the row's next factor, and for the O that it applies to."""
        factors, outputs = self.factors[half], self.outputs[half]
        factors.wait()
        factor = self.pipe.row_factors[tmem.own_lane(), half]
        factors.release(after_loads=True)
        if has_output:
            tmem.wait(outputs)
            outputs.advance()
        return factor

    def scaled(self, half: int, first_column: Int32, factor: Float32) -> Fragment:
        values = tmem.row(CHUNK)
        tmem.start_load(self.lanes + self.pipe.shapes.out_column(half) + first_column, values)
        for at in values.pair_positions():
            values.set_pair(*at, Pairs(packed=True).multiply(values.pair(*at), both(factor)))
        return values


@cute.jit
def store(pipe: Pipeline) -> None:
    tile = pipe.tiles.next()
    while tile.exists:
        for half in cutlass.range(pipe.shapes.halves, unroll=1):
            for part in cutlass.range_constexpr(len(pipe.tensors.outputs)):
                for column in cutlass.range(0, pipe.spec.v_dim, pipe.shapes.out.columns, unroll=1):
                    store_panel(
                        pipe, part, tile.result_place(pipe.first_row + half * LANES)._replace(column=column)
                    )
        tile = pipe.tiles.next()


def store_panel(pipe: Pipeline, part: int, place: tma.Place) -> None:
    shape = pipe.shapes.out
    pipe.panels.wait()
    panel = shape.at(pipe.staging, stages=2)[None, None, pipe.panels.stage]
    tma.send_slab(pipe.tensors.outputs[part], panel, shape.panel, place, pipe.spec.ragged)
    tma.wait_for_slabs()
    pipe.panels.release()


@cute.kernel
def forward(shapes: Constexpr, tensors: Tensors, options: Options, work: Work) -> None:
    pipe, warp = Pipeline(shapes, tensors, options, work), warp_index()
    pipe.cluster.meet()  # a pair allocates together, so both must have started
    if warp == _MULTIPLY_WARP:
        pipe.memory.allocate()
    pipe.cluster.initialise(*pipe.channels, pipe.drained, pipe.tiles)
    serve_registers, correct_registers, weigh_registers = _REGISTERS[shapes.warps // tmem.WARPS]
    if warp < tmem.WARPS:
        cute.arch.setmaxregister_decrease(serve_registers)
        if warp == _MULTIPLY_WARP:
            pipe.cluster.lead_or_relay(partial(multiply, pipe), partial(relay, pipe))
            pipe.drained.wait()  # so that no MMA or commit outlives the CTA
        elif warp == _LOAD_WARP:
            load_forward(pipe.tiles, options, tensors.serving, *pipe.inputs.loaded)
        elif warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        else:
            if cutlass.const_expr(not pipe.spec.serving):
                store(pipe)
    elif warp < 2 * tmem.WARPS:
        cute.arch.setmaxregister_decrease(correct_registers)
        Corrector(pipe).run()
    elif warp < shapes.first_converter:
        cute.arch.setmaxregister_increase(weigh_registers)
        Weigher(pipe, quotient(warp, tmem.WARPS) - 2).run()
    else:
        if cutlass.const_expr(shapes.converters > 0):
            pipe.inputs.convert(pipe.tiles, options, warp - shapes.first_converter)
    pipe.memory.free(owner=warp == _MULTIPLY_WARP)


def launch(spec: KernelSpec, call: Call, plan: cute.Tensor | None, stream: CUstream) -> None:
    shapes, work = Shapes(spec), Work.of(spec, call, plan)
    plan_forward(spec, call, plan, stream)
    forward(shapes, Tensors.of(spec, call, shapes.inputs, shapes.out), call.options, work).launch(
        grid=work.grid(spec, call.sm_count),
        block=[shapes.warps * WARP_SIZE, 1, 1],
        **launch_shape(spec),
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=not spec.static_schedule,
    )
    combine_splits(spec, call, stream)
