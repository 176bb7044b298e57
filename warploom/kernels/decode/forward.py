"""Attention's forward for few queries and many keys. Its time is that of reading the cache.

    role               warps  takes            gives
    load (producer)    4      the lengths      pieces, q, k, v (cp.async)
    attend (consumer)  8      pieces, q, k, v  out and lse, or a partial result

A consumer takes a *slice* of 16 keys from Q K' to P V by itself, with a softmax of its own. So the consumers
meet only at the end of a piece.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory.smem import SmemAllocator

from warploom.kernels.common.call import Call
from warploom.kernels.common.channel import initialise_barriers
from warploom.kernels.common.combine import launch_combine
from warploom.kernels.common.fp8 import Descales, with_scale
from warploom.kernels.common.scores import ScoreChain
from warploom.kernels.common.softmax import SLACK, SparingSoftmax
from warploom.kernels.common.tracing import WARP_SIZE, Record, least, select, warp_index
from warploom.kernels.decode import budget, mma
from warploom.kernels.decode.budget import CONSUMERS, LOADERS, OCTET, SLICE
from warploom.kernels.decode.loads import Loader, Pieces, Ring
from warploom.kernels.decode.results import Results, Teams
from warploom.kernels.decode.shares import Divisors, Extent, Job, Shares
from warploom.kernels.spec import SLOTS_FOR_EACH_SM, KernelSpec

_NEVER = 2**30  # as the first slice of a warp with no rows


class Pipeline(Record):
    """What the roles share."""

    def __init__(self, job: Job) -> None:
        self.job, self.spec, smem = job, job.spec, SmemAllocator()
        self.ring, self.results = Ring(smem, job.spec), Results(smem, job.spec, job.call)
        self.pieces, self.shares = Pieces(smem), Shares(smem, job)


class Attention(Record):
    """One warp's part of a piece."""

    def __init__(self, pipe: Pipeline, extent: Extent, descales: Descales, octets: int, warp: Int32) -> None:
        self.pipe, self.extent, self.warp, spec = pipe, extent, warp, pipe.spec
        self.teams = teams = Teams.of(extent.rows, octets, warp)
        self.first_row = least(teams.own, teams.count - 1) * teams.height
        self.queries, self.products = mma.Queries(spec, octets), mma.Products(spec, pipe.ring)
        scores = mma.accumulator(SLICE, octets, extent.piece.first_row + self.first_row)
        self.scores, self.descale = (
            scores.pack_gqa(pipe.job.by.group),
            descales.v if spec.fp8_cache else None,
        )
        self.out = mma.accumulator(spec.v_dim, octets, 0, run=2 if spec.fp8_cache else 1)
        options = pipe.job.call.options
        if spec.fp8_cache:
            scale = options.scale * descales.q * descales.k
            self.queries.factors.fill(select(scale < 0, Float32(-1), 1.0))
            options = with_scale(options, scale)
        self.online = SparingSoftmax(
            ScoreChain(spec, options),
            self.scores.height,
            SLACK * (spec.fp8_cache and not spec.max_logit),  # its weights are fp16, with bits to spare
        )
        self.chain = self.online.chain.at(extent.tile, extent.tile.head, self.scores.head_offsets)

    @cute.jit
    def run(self) -> None:
        ring, piece, teams = self.pipe.ring, self.extent.piece, self.teams
        if piece.blocks > 0:
            ring.wait()
            self.queries.read(ring, self.first_row)
            ring.release(after_loads=True)
        index, slices = select(teams.own < teams.count, teams.member, _NEVER), ring.k.rows // SLICE
        for block in cutlass.range(piece.first_block, piece.first_block + piece.blocks, unroll=1):
            ring.wait()
            while index < slices:
                self.step(block, index)
                index += teams.size
            index -= slices
            ring.release(after_loads=True)
        if cutlass.const_expr(self.pipe.spec.max_logit):
            self.report()
        self.pipe.results.store(self.extent, teams, self.online, self.out, self.descale, self.warp)

    def report(self) -> None:
        tile, like, target = self.extent.tile, self.scores, self.pipe.job.call.options.max_logit
        for row, (position, head) in enumerate(zip(like.row_offsets, like.head_offsets, strict=True)):
            self.online.report(row, self.online.total[row], target, tile.head + head, position < tile.length)

    @cute.jit
    def step(self, block: Int32, index: Int32) -> None:
        sight, within = self.extent.sight, index * SLICE
        self.products.score(self.scores, self.queries, index)
        self.chain.apply(self.scores, sight.first_column(block) + within)
        if self.extent.needs_mask(block):
            sight.mask(self.scores, block, sight.tile.head, within)
        self.online.update_with(self.scores, self.out)
        self.products.add_values(self.out, self.scores, index)


@cute.jit
def attend(pipe: Pipeline, warp: Int32) -> None:
    piece, descales = pipe.pieces.next()
    while piece.first_row >= 0:
        extent = Extent(pipe.job, piece)
        if budget.octets(pipe.spec) == 1 or extent.rows <= OCTET:
            Attention(pipe, extent, descales, 1, warp).run()
        else:
            Attention(pipe, extent, descales, 2, warp).run()
        piece, descales = pipe.pieces.next()


@cute.kernel
def decode(spec: Constexpr, call: Any, divisors: Divisors) -> None:
    pipe, warp = Pipeline(Job(spec, call, divisors)), warp_index()
    initialise_barriers((pipe.ring, pipe.pieces))
    cute.arch.griddepcontrol_wait()
    pipe.shares.sequences.survey()
    cute.arch.sync_threads()
    pipe.shares.weigh(pipe.results.clear_unused)
    cute.arch.sync_threads()
    if warp < CONSUMERS:
        attend(pipe, warp)
    else:
        Loader(pipe.job, pipe.ring, pipe.pieces, warp - CONSUMERS).run(pipe.shares)


def launch(spec: KernelSpec, call: Call, stream: CUstream) -> None:
    divisors = Divisors.of(call)
    decode(spec, call, divisors).launch(
        grid=[call.sm_count, 1, 1],
        block=[(CONSUMERS + LOADERS) * WARP_SIZE, 1, 1],
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )
    launch_combine(spec, call, SLOTS_FOR_EACH_SM * call.sm_count, divisors.group.value, stream)
