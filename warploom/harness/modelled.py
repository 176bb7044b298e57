"""warploom's launches for a call, as the cycle model takes them.

Dispatch chooses the kernel and the splits, the kernels' own code gives the tiles and their order, and the
compiled kernel gives the costs.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import warploom
from warploom.core.decoding import most_queries
from warploom.core.signature import signature_of
from warploom.core.splits import backward_splits, split_count
from warploom.emulator.launch import Launch
from warploom.harness import as_data, modelled_decode, probes
from warploom.harness.workload import Workload
from warploom.interface import dispatch, launch, targets
from warploom.interface.dispatch import Route
from warploom.kernels.common.mask import Blocks
from warploom.kernels.common.order import Work
from warploom.kernels.common.sequences import Entry
from warploom.kernels.common.splits import count_splits
from warploom.kernels.common.tile import Tile, Tiling
from warploom.kernels.common.walk import walk_of
from warploom.kernels.spec import (
    CELL,
    Config,
    KernelSpec,
    Mask,
    Pass,
)
from warploom.timing.call import Compute, Stage, Traffic, Transfer
from warploom.timing.chips import Assumed, Chip
from warploom.timing.tiles import Tiles

_PLANNER = Transfer("plan", 0)


def stages(
    call: Workload,
    kind: Pass,
    chip: Chip,
    scenarios: Sequence[Assumed] = (),
    config: Config | None = None,
    splits: int | None = None,
) -> list[Stage]:
    """With costs under each of the `scenarios`, or else under the chip's own assumptions."""
    spec, problem = call.spec(kind, chip.arch, config), call.operands("meta").problem(kind, config)
    signature, scenarios = signature_of(problem), scenarios or [chip.assumed]
    if signature.pads:
        raise NotImplementedError("the model has no call with dims that the host pads")
    if spec.decode:
        return modelled_decode.stages(spec, call, chip, scenarios)
    first: list[Stage] = []
    if beside := dispatch.beside(signature, spec):
        most = most_queries(call.heads[0] // call.heads[1])
        short, long = (
            tuple(x for x in call.lengths if (x[0] <= most) == is_short) for is_short in (True, False)
        )
        first = modelled_decode.stages(beside, call._replace(lengths=short or ((1, 0),)), chip, scenarios)
        call = call._replace(lengths=long or ((most + 1, 0),))
    (qk_dim, v_dim), (queries, keys) = call.dims, call.rows
    row = 2 * (qk_dim + v_dim)  # bytes of K and V, or of Q and dO

    def compute(name: str, tiling: Tiling, traffic: Traffic, splits: int = 1) -> Compute:
        if call.bias:
            scores, own = tiling.tile_rows * tiling.block_rows * spec.pack, problem.bias
            traffic = traffic._replace(
                once=traffic.once + (0 if own is None else own.nbytes), from_l2=scores * call.bias.itemsize
            )
        return Compute(
            name,
            tiles_of(tiling, call, chip.sm_count, splits),
            _costs(tiling, call, splits, chip, scenarios, name),
            spec.config.ctas,
            traffic,
            downwards=True,
            ordered=tiling.waits_for_others,
            overlaps=tiling.is_dependent,
        )

    tiling, planner = Tiling.of(spec), [_PLANNER] * spec.ragged
    planner += [Transfer("pack the mask", math.prod(call.lengths[0]))] * (call.stated_as == "matrix")
    first += [Transfer("clear the largest logits", 0)] * spec.max_logit
    precision = (2 * v_dim + 12) * spec.precise  # bytes of a row's residual and state
    if kind == "forward":
        most = split_count(spec, problem, chip.sm_count) if spec.serving else 1
        counts = _serving_splits(tiling, call, chip.sm_count, most)
        partials = sum(len_q * n for (len_q, _), n in zip(call.lengths, counts, strict=True) if n > 1)
        partials *= 4 * v_dim * call.heads[0]
        traffic = Traffic(
            tiling.block_rows * row / (1 + spec.fp8_cache), 0, queries * (row + 4 + precision) + partials
        )
        if spec.qv:  # a pair reads a latent once for its scores, and once for its sum
            again = 2 * v_dim * tiling.block_rows * (spec.config.ctas - 1) / (1 + spec.fp8_cache)
            traffic = traffic._replace(once=traffic.once + queries * 2 * v_dim, from_l2=again)
        merge = Transfer("combine", partials, reused=partials, overlaps=True)
        return [*first, *planner, compute("main", tiling, traffic, most), *[merge] * (most > 1)]

    splits = splits or backward_splits(spec, problem, chip.sm_count)
    sums = 0 if spec.dq_apart else 4 * spec.qk_dim  # bytes of a row of dQ's accumulator
    partials = 2 * keys * row * splits * (splits > 1)
    once = keys * row * splits + (partials or keys * row)
    streamed = tiling.block_rows * (row + 4 * spec.statistics)
    reread = queries * 4 * spec.qk_dim * spec.accumulates_dq + partials
    reread += 2 * queries * qk_dim * spec.precise  # the anchors, as if no two rows shared one
    written = 2 * queries * qk_dim * spec.accumulates_dq + keys * row * bool(partials)
    main: list[Stage]
    if spec.is_large:  # what is summed is loaded again, unless it was not scored
        again = 2 * qk_dim * tiling.block_rows
        main = [
            compute("dk", tiling, Traffic(streamed, 0, once - keys * 2 * v_dim * splits, again), splits),
            *planner,
            compute("dv", tiling, Traffic(streamed, 0, once - keys * row * splits / 2), splits),
        ]
    else:
        again, main = 0, [compute("main", tiling, Traffic(streamed, tiling.block_rows * sums, once), splits)]
    found: list[Stage] = [
        *planner,
        Transfer("prepare", queries * (4 * v_dim + sums + 12 + precision), overlaps=spec.ragged),
        *main,
        *[Transfer("finish", reread + written, reused=reread, overlaps=True)] * bool(reread),
    ]
    if spec.dq_apart:
        tiling = Tiling(spec, True, spec.config.tile_k, spec.config.tile_q)
        traffic = Traffic(tiling.block_rows * row, 0, queries * (row + 2 * qk_dim + 8), again)
        found += [*planner, compute("dq", tiling, traffic)]
    return found + [Transfer("sum the sinks' terms", 4 * queries)] * call.sinks


def tiles_of(tiling: Tiling, call: Workload, sm_count: int, splits: int = 1) -> Tiles:
    spec, (heads, key_heads) = tiling.spec, call.heads
    clusters, group = max(sm_count // spec.config.ctas, 1), heads // key_heads // spec.pack
    sides = [tiling.own_first(*each) for each in call.lengths]
    everything = sum(map(sum, sides))
    left, right = (everything if side is None else side for side in call.band)
    options: Any = SimpleNamespace(left=left, right=right)
    own_heads = heads // spec.pack if tiling.by_queries else key_heads
    work = Work(options, len(sides), own_heads, group, *sides[0]).split(1 if spec.serving else splits)
    counts = _serving_splits(tiling, call, sm_count, splits if spec.serving else 1)
    entries = (
        list(_plan(sides, tiling.tile_rows, counts)) if spec.ragged else [None] * work.dense_blocks(tiling)
    )
    walks, rows, cells = {}, [], as_data.cells(*call.lengths[0], call.density) if call.density < 1 else None
    for index in range(len(entries) * work.heads):
        tile = work.tile(tiling, index, clusters, entries[index // work.heads])
        if (key := (tile.first_row, tile.length, tile.other_length, tile.split, tile.splits)) not in walks:
            if spec.gathers:
                blocks = Blocks(0, 0, 0, -(-call.listed // tiling.block_rows)).split(tile.split, tile.splits)
            else:
                blocks = walk_of(_as_band(tiling, call), options, tile, group).blocks
            count = blocks.count if cells is None else _kept_steps(tiling, tile, cells, blocks.count)
            walks[key] = blocks.first, blocks.first + count, min(blocks.edges, count)
        stream = (tile.sequence * heads + tile.other_head) * splits + tile.split
        # Lists are taken to share no key.
        rows.append((*walks[key], stream * everything + tile.first_row if spec.gathers else stream))
    return Tiles.of(rows)


def _as_band(tiling: Tiling, call: Workload) -> Tiling:
    """Where a band is stated as data, the scheduler lists the steps that the band's own walk takes."""
    if not tiling.spec.listed:
        return tiling
    (left, right), bottom_right = call.band, call.options.get("bottom_right", True)
    mask: Mask = "window" if left is not None else "full" if right is None else "causal"
    spec = tiling.spec._replace(ranges=False, cells=False, draft=False, mask=mask, bottom_right=bottom_right)
    return Tiling(spec, tiling.by_queries, tiling.tile_rows, tiling.block_rows)


def _kept_steps(tiling: Tiling, tile: Tile, cells: torch.Tensor, steps: int) -> int:
    own = cells if tiling.by_queries else cells.T
    rows = own[tile.first_row // CELL : (tile.first_row + tiling.tile_rows - 1) // CELL + 1]
    return round(steps * float(rows.any(0).float().mean()))


def _serving_splits(tiling: Tiling, call: Workload, sm_count: int, most: int) -> list[int]:
    """Of each sequence."""
    reach = math.inf if call.band[0] is None else call.band[0] + tiling.tile_rows
    blocks = [math.ceil((call.listed or min(len_k, reach)) / tiling.block_rows) for _, len_k in call.lengths]
    tiles = [-(-len_q // tiling.tile_rows) * call.heads[0] // tiling.spec.pack for len_q, _ in call.lengths]
    total = max(sum(map(operator.mul, tiles, blocks)), 1)
    clusters = max(sm_count // tiling.spec.config.ctas, 1)
    return [count_splits(tiling.spec, each, total, clusters, most) for each in blocks]


def _plan(sides: Sequence[tuple[int, int]], tile_rows: int, splits: Sequence[int]) -> Iterator[Entry]:
    """As the planner sorts them: by the power of two of the other side's length, in one split."""
    first = 0
    for sequence in sorted(
        range(len(sides)), key=lambda each: -(sides[each][1] // splits[each]).bit_length()
    ):
        (own, other), count = sides[sequence], splits[sequence]
        entries = -(-own // tile_rows) * count
        yield from [Entry(sequence, first, 0, own, own, 0, other, count)] * entries
        first += entries


def traced(spec: KernelSpec, call: Workload, splits: int = 1) -> list[Launch]:
    """This very kernel's launches on one cluster, whichever kernel dispatch would give the call."""
    operands = call.operands("cpu")
    problem = operands.problem()
    with warploom.emulate(spec.arch, schedule="early", sm_count=1, trace=True) as device:
        target = targets.target_of(problem.q)
        assert target is not None
        if spec.kind == "forward":
            launch.forward(problem, Route(target, spec))
        else:  # what the backward does depends on no value
            d_out, lse = operands.d_out, torch.full(problem.lse_shape, 10.0)
            state = torch.zeros(3, *(1, *lse.shape)[-3:])
            kept = (d_out, state) if spec.precise else ()
            with mock.patch.object(launch, "backward_splits", return_value=splits):
                launch.backward(problem, Route(target, spec), d_out, lse, d_out, None, precision=kept)
    return device.launches


def probed_kernel(spec: KernelSpec) -> KernelSpec:
    """It differs at most in the corner of its diagonal, which lets a small call have long tiles."""
    return spec._replace(bottom_right=spec.kind == "forward" and (spec.mask != "full" or spec.alibi))


def _costs(
    tiling: Tiling, call: Workload, splits: int, chip: Chip, scenarios: Sequence[Assumed], name: str
) -> probes.Measured:
    spec, splits = probed_kernel(tiling.spec), 1 if tiling.spec.serving else min(splits, 2)
    call = call._replace(options={**call.options, "num_splits": 1}) if spec.serving else call
    if call.stated_as:  # with the corner that `probed_kernel` would give a band
        call = call._replace(density=1, options={**call.options, "bottom_right": spec.kind == "forward"})
    tiling = Tiling(spec, tiling.by_queries, tiling.tile_rows, tiling.block_rows)
    is_dq, launch_index = name == "dq", {"dv": 1, "dq": -1}.get(name, 0)
    # Where dQ is made apart, dK and dV take a sweep each.
    both = spec.qk_dim + spec.v_dim
    sweeps = (both + spec.qk_dim, both) if spec.dq_apart and name == "main" else (1,)
    one_group = call._replace(heads=(spec.pack * splits, 1))
    shapes = probes.Shapes(one_group, tiling.by_queries, tiling.tile_rows, tiling.block_rows)

    def small(workload: Workload) -> probes.Small:
        return probes.Small(workload, tiles_of(tiling, workload, 1, splits), splits, sweeps)

    def run(workload: Workload) -> Launch:
        return [each for each in traced(spec, workload, splits) if each.mma_flops][launch_index]

    # Elsewhere a tile's count of edges is fixed. Here it grows with the group.
    has_edges = call.band != (None, None) and not tiling.by_queries and call.heads[0] > call.heads[1]
    masked = small(shapes.edges(splits)) if has_edges else None
    smalls = small(shapes.long(is_dq, splits)), small(shapes.short(splits))
    return probes.measure(f"{name} {_code(spec)}", run, smalls, chip, scenarios, masked)


@cache
def _code(spec: KernelSpec) -> str:
    return probes.digest(targets.compiled(spec).ptx)
