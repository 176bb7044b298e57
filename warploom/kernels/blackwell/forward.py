"""Attention's forward on Blackwell. The pipeline is FlashAttention-4's (Zadouri et al., 2026).

    role             warps            takes                      gives
    schedule         1                the plan                   tiles
    load (producer)  1                tiles                      q, k, v (TMA)
    load values      1, for pages     tiles                      v, in the first loader's place
    mma              1                q, k, v, P, O corrected    S = Q K', O += P V
    softmax          4 for each half  S                          P, factors, lse
    correction       4                factors, O                 O corrected; at the end, the output
    convert          4, if needed     k, v in FP8                k, v in 16 bits
    epilogue         1, if needed     slabs of the output        out (TMA)

A tile has two *halves* of 128 queries, which ping-pong: one's softmax runs under the other's MMAs. A thread
has a whole row. With the widest heads there is one half, whose scores alternate between the two slots. In a
pair of CTAs each has its own halves, and loads half of K and V.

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
from warploom.kernels.blackwell.budget import out_columns
from warploom.kernels.blackwell.cluster import Cluster, Relay
from warploom.kernels.blackwell.epilogue import DirectEpilogue, TmaEpilogue, slab_shape
from warploom.kernels.blackwell.tmem import CHUNK, LANES
from warploom.kernels.common import tma
from warploom.kernels.common.call import Call, element_type, itemsize, weight_type
from warploom.kernels.common.cells import launch_packer
from warploom.kernels.common.channel import Channel
from warploom.kernels.common.combine import combine_splits
from warploom.kernels.common.epilogue import Outputs, ResultRow, clear_if
from warploom.kernels.common.f32x2 import F32x2, both
from warploom.kernels.common.inputs import Inputs, InputShapes, Sources
from warploom.kernels.common.loads import load_forward, load_values
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.order import Work
from warploom.kernels.common.plan import launch_planner
from warploom.kernels.common.precise import make_softmax
from warploom.kernels.common.scores import HeadChain
from warploom.kernels.common.softmax import SLACK, OnlineSoftmax
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.tracing import WARP_SIZE, Record, quotient, variables, warp_index
from warploom.kernels.common.walk import ForwardWalk
from warploom.kernels.spec import KernelSpec

# The first warpgroup has a role for each warp. Then come correction, softmax and any converters.
_MMA_WARP, _LOAD_WARP, _SCHEDULE_WARP, _EPILOGUE_WARP = range(4)
# For each number of warpgroups: the registers of the first, of correction, and of softmax.
_REGISTERS = {3: (96, 128, 240), 4: (56, 72, 192)}
_CROWDED_REGISTERS = 48, 64, 200  # for a softmax that does more to each score
_SLOTS = 2


class Shapes(Record):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling, config = spec, Tiling.of(spec), spec.config
        self.inputs = self.q, self.k, self.v = InputShapes.of(spec)
        self.halves = self.q.rows // LANES
        self.early_keys = max(config.tile_k - CHUNK, CHUNK)  # meet V while the softmax is still at the rest
        self.depth = _SLOTS // self.halves  # slots for each half
        self.first_converter, self.converters = (2 + self.halves) * tmem.WARPS, tmem.WARPS * spec.widens_v
        self.loaders = 2 if spec.page_rows else 1  # the second is the epilogue's warp, which serving spares
        self.warps = self.first_converter + self.converters
        is_crowded = self.halves == 2 and (spec.precise or (spec.prescale and spec.v_dim <= 64))
        self.registers = _CROWDED_REGISTERS if is_crowded else _REGISTERS[self.warps // tmem.WARPS]

    def scores_column(self, half: Any, stage: Int32) -> Int32:
        return (half * self.depth + stage) * self.spec.config.tile_k

    def out_column(self, half: int) -> int:
        return _SLOTS * self.spec.config.tile_k + half * out_columns(self.spec)


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, shapes: Shapes, sources: Sources, outputs: Outputs, work: Work) -> None:
        self.spec, self.shapes, self.options = shapes.spec, shapes, work.options
        self.sources, self.outputs = sources, outputs
        spec, smem = self.spec, SmemAllocator()
        q = tma.allocate(smem, element_type(spec), shapes.q.size)
        self.inputs = Inputs(smem, spec, shapes.inputs, sources, q, 1, shapes.converters)
        self.q, self.k, self.v = self.inputs.operands
        self.epilogue = (DirectEpilogue if spec.serving else TmaEpilogue)(smem, spec, outputs)
        self.cluster = cluster = Cluster(spec)
        self.first_row = cluster.rank * shapes.q.rows
        cluster.split_rows(self.q)
        cluster.split_rows(self.k)
        cluster.split_columns(self.v)
        self.channels = [*self.inputs.channels, *self.epilogue.channels]
        # A slot is released once the early keys' P is in it and O is corrected. Then comes the rest of P.
        self.scores = cluster.from_mmas(smem, shapes.depth, 2 * tmem.WARPS, copies=shapes.halves)
        self.late_weights = cluster.to_mmas(smem, shapes.depth, tmem.WARPS, copies=shapes.halves)
        self.out = cluster.from_mmas(smem, 1, consumer_warps=0, copies=shapes.halves)
        self.factors = Channel(smem, 1, tmem.WARPS, tmem.WARPS, copies=shapes.halves)
        self.row_factors = smem.allocate_tensor(Float32, cute.make_layout((LANES, shapes.halves)))
        self.drained = cluster.from_mmas(smem, 1, consumer_warps=0)
        self.tiles = cluster.scheduler(
            smem, shapes.tiling, work, shapes.warps - 3 + shapes.loaders + self.epilogue.warps
        )
        self.memory = tmem.Allocation(smem, cluster)
        self.channels += [self.scores, self.late_weights, self.out, self.factors, self.drained, self.tiles]

    def each_half(self, channel: Channel) -> list[Channel]:
        return [channel.fork(half) for half in range(self.shapes.halves)]


class MmaWarp(Record):
    """The MMAs of one half alternate with the other's. The scores run `depth` blocks ahead of the output."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.issuer = pipe, mma.Issuer(pipe.memory.base(), pipe.cluster.ctas)
        self.q, self.k = (Operand.of(x.buffer, x.shape) for x in (pipe.q, pipe.k))
        self.v = Operand.of(pipe.v.buffer, pipe.v.shape, is_transposed=True)
        self.scores, self.weights = pipe.each_half(pipe.scores), pipe.each_half(pipe.scores)
        self.late_weights, self.out = pipe.each_half(pipe.late_weights), pipe.each_half(pipe.out)

    @cute.jit
    def run(self) -> None:
        pipe, shapes = self.pipe, self.pipe.shapes
        tile = pipe.tiles.next()
        while tile.exists:
            count = pipe.tiles.walk(tile).count
            pipe.q.wait()
            if count == 0:
                mma.release(pipe.q)
            for step in cutlass.range(-shapes.depth, count, unroll=1):
                self.issuer.begin_step(step + shapes.depth)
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
        add(accumulate=~first, depth=range(shapes.early_keys))
        tmem.wait(self.late_weights[half])
        self.late_weights[half].advance()
        add(accumulate=True, depth=range(shapes.early_keys, shapes.v.rows))
        slot.advance()
        mma.publish(self.out[half])
        if half == shapes.halves - 1:
            mma.release(pipe.v)


def issue_mmas(pipe: Pipeline) -> None:
    MmaWarp(pipe).run()


def relay(pipe: Pipeline) -> None:
    load_forward(pipe.tiles, None, *map(Relay, pipe.inputs.loaded))


class SoftmaxWarps(Record):
    """Those of one half."""

    def __init__(self, pipe: Pipeline, half: Int32) -> None:
        self.pipe, self.half, self.lanes = pipe, half, pipe.memory.own_lanes()
        self.slot, self.late_weights, self.factors = (
            each.fork(half) for each in (pipe.scores, pipe.late_weights, pipe.factors)
        )
        self.scores = tmem.row(pipe.shapes.v.rows, pipe.first_row + half * LANES).pack_gqa(pipe.spec.pack)

    @cute.jit
    def run(self) -> None:
        pipe = self.pipe
        tile = pipe.tiles.next()
        while tile.exists:
            self.run_tile(tile)
            tile = pipe.tiles.next()

    def run_tile(self, tile: Tile) -> None:
        pipe, walk = self.pipe, self.pipe.tiles.walk(tile)
        softmax = make_softmax(pipe.sources.chain(pipe.spec, pipe.options, tile), 1, SLACK)
        walk.visit(
            partial(self.step, walk, softmax.chain.at(tile, tile.head, self.scores.head_offsets), softmax)
        )
        row = ResultRow(pipe.spec, pipe.outputs, tile, self.scores, 0)
        self.send(row.finish(softmax, pipe.options, pipe.sources.descales))

    def step(
        self, walk: ForwardWalk, chain: HeadChain, softmax: OnlineSoftmax, block: Int32, masked: bool
    ) -> None:
        spec, scores, first_key = self.pipe.spec, self.scores, walk.first_column(block)
        address = self.lanes + self.pipe.shapes.scores_column(self.half, self.slot.stage)
        tmem.wait(self.slot)
        tmem.load(address, scores)
        chain.apply(scores, first_key, masked)
        if masked:
            walk.mask(scores, block, walk.tile.head)
        softmax.raise_maximum(scores, first_key)
        self.send(softmax.correction[0])
        for index, first in enumerate(range(0, scores.width, CHUNK)):
            softmax.exponentiate(scores, range(first, first + CHUNK))
            kept = chain.dropped(scores, first_key, columns=range(first, first + CHUNK))
            weights = tmem.rounded(tmem.chunk(kept.values, index), weight_type(spec))
            tmem.store(address + first * itemsize(weights.element_type) // 4, weights)
            softmax.add_rounded(weights)
            if first + CHUNK == self.pipe.shapes.early_keys:
                tmem.finish_stores()
                tmem.release(self.slot)
        tmem.finish_stores()
        tmem.before_signal()
        self.late_weights.publish()
        softmax.add_up(scores)

    def send(self, factor: Float32) -> None:
        """What the row's output is to be multiplied by: after each block, and once more at the end."""
        self.factors.acquire()
        self.pipe.row_factors[tmem.own_lane(), self.half] = factor
        self.factors.publish()


class CorrectionWarps(Record):
    """They rescale O while the softmax goes on, and at the end normalise it for the epilogue."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.lanes, self.stager = pipe, pipe.memory.own_lanes(), pipe.epilogue.stager()
        self.slots, self.out, self.factors = map(pipe.each_half, (pipe.scores, pipe.out, pipe.factors))

    @cute.jit
    def run(self) -> None:
        """A tile's first P V needs no correction, only the last tile's O out of its way."""
        pipe = self.pipe
        for half in cutlass.range_constexpr(pipe.shapes.halves):
            self.slots[half].release()
        tile = pipe.tiles.next()
        while tile.exists:
            count = pipe.tiles.walk(tile).count
            for step in cutlass.range(count, unroll=1):
                for half in cutlass.range_constexpr(pipe.shapes.halves):
                    correction = self.receive(half, has_output=step > 0)
                    if step > 0:
                        self.correct(half, correction)
            for half in cutlass.range_constexpr(pipe.shapes.halves):
                self.finish(tile, half, has_output=count > 0)
                tmem.finish_loads()
                if count > 0:
                    tmem.release(self.slots[half])
            tile = pipe.tiles.next()
        tmem.before_signal()

    @cute.jit
    def correct(self, half: Constexpr, correction: Float32) -> None:
        if cute.arch.vote_any_sync(correction != 1.0):
            for first in cutlass.range(0, self.pipe.spec.v_dim, CHUNK, unroll=1):
                values = self.scaled(half, correction, first)
                tmem.finish_loads()
                tmem.store(self.lanes + self.pipe.shapes.out_column(half) + first, values)
            tmem.finish_stores()
        tmem.release(self.slots[half])

    def finish(self, tile: Tile, half: int, has_output: Any) -> None:
        pipe, factor = self.pipe, self.receive(half, has_output)
        like = tmem.row(CHUNK, pipe.first_row + half * LANES).pack_gqa(pipe.spec.pack)
        row = ResultRow(pipe.spec, pipe.outputs, tile, like, 0)
        pipe.epilogue.store(self.stager, row, partial(self.finished, half, factor, has_output, row.used))

    @cute.jit
    def receive(self, half: Constexpr, has_output: Any) -> Float32:
        """Wait for the row's next factor, and for the O that it applies to."""
        factors, out = self.factors[half], self.out[half]
        factors.wait()
        factor = self.pipe.row_factors[tmem.own_lane(), half]
        factors.release(after_loads=True)
        if has_output:
            tmem.wait(out)
            out.advance()
        return factor

    def scaled(self, half: int, factor: Float32, first_column: Int32) -> cute.Tensor:
        chunk = tmem.row(CHUNK)
        tmem.start_load(self.lanes + self.pipe.shapes.out_column(half) + first_column, chunk)
        for at in chunk.pair_positions():
            chunk.set_pair(*at, F32x2(native=True).multiply(chunk.pair(*at), both(factor)))
        return chunk.values

    @cute.jit
    def finished(self, half: Constexpr, factor: Float32, has_output: Any, used: Any, first: Int32) -> Any:
        values = variables(Float32, CHUNK, 0.0)
        if has_output:  # or else the next tile's MMAs may be writing there
            values.store(self.scaled(half, factor, first).load())
            clear_if(~used, values)
        return values


@cute.kernel
def forward(shapes: Constexpr, sources: Sources, outputs: Outputs, work: Work) -> None:
    pipe, warp = Pipeline(shapes, sources, outputs, work), warp_index()
    pipe.cluster.meet()  # a pair allocates together, so both must have started
    if warp == _MMA_WARP:
        pipe.memory.allocate()
    pipe.cluster.initialise(*pipe.channels)
    first_registers, correction_registers, softmax_registers = shapes.registers
    if warp < tmem.WARPS:
        cute.arch.setmaxregister_decrease(first_registers)
        q, k, v = pipe.inputs.loaded
        if warp == _MMA_WARP:
            pipe.cluster.lead_or_relay(partial(issue_mmas, pipe), partial(relay, pipe))
            pipe.drained.wait()  # so that no MMA or commit outlives the CTA
        elif warp == _LOAD_WARP:
            load_forward(pipe.tiles, sources.descales, q, k, v if shapes.loaders == 1 else None)
        elif warp == _SCHEDULE_WARP:
            pipe.tiles.run()
        elif cutlass.const_expr(shapes.loaders > 1):
            load_values(pipe.tiles, v)
        else:
            pipe.epilogue.run(pipe.tiles, pipe.first_row, shapes.halves)
    elif warp < 2 * tmem.WARPS:
        cute.arch.setmaxregister_decrease(correction_registers)
        CorrectionWarps(pipe).run()
    elif warp < shapes.first_converter:
        cute.arch.setmaxregister_increase(softmax_registers)
        SoftmaxWarps(pipe, quotient(warp, tmem.WARPS) - 2).run()
    else:
        if cutlass.const_expr(shapes.converters > 0):
            pipe.inputs.convert(pipe.tiles, warp - shapes.first_converter)
    pipe.memory.free(owner=warp == _MMA_WARP)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    shapes = Shapes(spec)
    launch_packer(spec, call.options, stream)
    launch_planner(call, {shapes.tiling: call.plan}, stream)
    work, outputs = Work.of(shapes.tiling, call, call.plan), Outputs.of(call, slab_shape(spec))
    forward(shapes, Sources.of(spec, call, shapes.inputs), outputs, work).launch(
        **work.launch_options(shapes.tiling, call.sm_count, shapes.warps * WARP_SIZE), stream=stream
    )
    combine_splits(spec, call, stream)
