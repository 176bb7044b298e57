"""FlashAttention-4's launches for a call, as the cycle model takes them.

The library itself chooses the configuration, and its compiled kernel gives the costs. Importing it patches
the DSL, so each architecture needs a process of its own: see `modelled_calls.py`.
"""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from fa4_tiles import Layout, positions_of, tiles_of

from warploom.emulator import Device
from warploom.emulator.barriers import MBarrier
from warploom.emulator.grid import Grid
from warploom.emulator.launch import Launch
from warploom.emulator.shadow import Shadow
from warploom.harness import probes
from warploom.harness.dsl_host import Host, align_allocations, aligned
from warploom.harness.peers import flash_options
from warploom.harness.workload import Workload
from warploom.kernels.spec import Pass
from warploom.store import cache as kernel_cache
from warploom.timing.call import Compute, Stage, Traffic, Transfer
from warploom.timing.chips import Assumed, Chip
from warploom.timing.tiles import Tiles

_SEARCHED_BATCH = 256  # a larger packed batch gets a table of its tiles, from one more launch


class _Chosen(Exception):
    """Ends a call once it has selected its configuration."""


def _ignore(*_: object) -> None: ...


class FlashAttention4:
    def __init__(self, arch: str) -> None:
        self.arch, self._folder = arch, tempfile.TemporaryDirectory()
        self._host = Host(arch, Path(self._folder.name), 2, lambda *call: self._device.call(*call))
        align_allocations()
        from flash_attn.cute import config, interface

        self._config, self._interface = config, interface

    def choose(self, kind: Pass, call: Workload, sm_count: int, early: bool = False) -> Any:
        name, chosen, requests = self._selector(kind), [], {}
        select = getattr(self._interface, name)
        if early and kind == "backward":
            loops = _has_dq_apart(call, self.arch) and call.heads[0] > call.heads[1]
            requests = {"requested_pack_gqa": 0, "requested_head_loop": loops}

        def note(inputs: Any) -> None:
            chosen.append(select(inputs._replace(num_sms=sm_count, **requests)))
            raise _Chosen

        with (
            mock.patch.object(self._interface, name, note),
            mock.patch.dict(self._config._CAUSAL_CLC_DEFAULT, clear=early),
            suppress(_Chosen),
        ):
            self._call(kind, call, "meta")
        return chosen[0]

    def run(self, kind: Pass, call: Workload, config: Any) -> list[Launch]:
        """Traced on one cluster."""
        self._device = Device(self.arch, schedule="early", sm_count=1, allow_warnings=True, trace=True)
        self._host.sm_count = 1 + config.use_2cta_instrs
        os.environ["FLASH_ATTENTION_NUM_SMS"] = str(self._host.sm_count)
        with (
            mock.patch.object(self._interface, self._selector(kind), return_value=config),
            # The sanitizer cannot prove all of its waits and reads safe. Only their time counts here.
            mock.patch.object(MBarrier, "note_wait", _ignore),
            mock.patch.object(Shadow, "_conflict", _ignore),
        ):
            self._call(kind, call, "cpu")
        return self._device.launches

    def main_launch(self, kind: Pass, call: Workload, config: Any, first_tile_only: bool) -> Launch:
        """What the backward does depends on no value, so the kernels around it need not even compile."""
        with ExitStack() as patches:
            for name in "_bwd_preprocess", "_bwd_postprocess_convert":
                patches.enter_context(mock.patch.object(self._interface, name))
            if first_tile_only:
                patches.enter_context(
                    mock.patch.object(Grid, "claim_cluster", lambda grid: (0, None)[grid.started])
                )
            return next(each for each in self.run(kind, call, config) if each.mma_flops)

    @staticmethod
    def _selector(kind: Pass) -> str:
        return "select_fwd_config" if kind == "forward" else "select_bwd_config"

    def _call(self, kind: Pass, call: Workload, device: str) -> None:
        operands = call.operands(device)
        theirs = flash_options(operands, None)
        theirs["window_size_left"], theirs["window_size_right"] = theirs.pop("window_size")
        q, k, v, d_out = map(aligned, operands[1:5])
        if call.sinks:
            theirs["learnable_sink"] = aligned(theirs["learnable_sink"].bfloat16())
        if kind == "forward":
            self._interface._flash_attn_fwd(q, k, v, return_lse=True, **theirs)
        else:
            lse = aligned(torch.full(q.shape[:-1], 10.0, device=device).mT.contiguous())
            self._interface._flash_attn_bwd(
                q, k, v, d_out, d_out, lse, deterministic=call.deterministic, **theirs
            )


library = cache(FlashAttention4)


def stages(
    call: Workload, kind: Pass, chip: Chip, scenarios: Sequence[Assumed], early: bool = False
) -> list[Stage]:
    """An `early` release, up to 4.0.0b35, is modelled by today's kernels under that release's choices.

    On Blackwell its causal forward was not persistent, and its backward did not pack heads.
    """
    dq_apart = early and kind == "backward" and _has_dq_apart(call, chip.arch)
    call = call._replace(deterministic=call.deterministic and not dq_apart)
    config = library(chip.arch).choose(kind, call, chip.sm_count, early)
    if getattr(config, "use_swapab", False):
        raise NotImplementedError("the call takes a decoding kernel, which is not modelled")
    layout = Layout.of(kind, config, call)
    tiles, costs = tiles_of(layout, call), _costs(call, kind, config, layout, chip, scenarios)
    (qk_dim, v_dim), (queries, keys) = call.dims, call.rows
    tables = [Transfer("tile table", 0)] * (call.packed and len(call.lengths) > _SEARCHED_BATCH)
    if kind == "forward":
        traffic = Traffic(2 * layout.block * (qk_dim + v_dim), 0, queries * (2 * (qk_dim + v_dim) + 4))
        main = Compute("main", tiles, costs, layout.ctas, traffic, True, static=config.is_static_persistent)
        return [*([Transfer("clear", 0)] if config.use_dynamic_varlen else tables), main]

    if dq_apart:
        return _with_dq_apart(call, layout, tiles, costs)
    summed_qk, summed_v = (-(-dim // config.hdim_multiple_of) * config.hdim_multiple_of for dim in call.dims)
    parts = call.heads[0] // call.heads[1] // (layout.pack * layout.loop)  # tiles that share a key's dK
    sums = [4 * keys * dim for dim in (summed_qk, summed_v)] if parts > 1 else []
    written = 2 * sum(sums) if sums else 2 * keys * (qk_dim + v_dim)
    traffic = Traffic(
        layout.block * (2 * (qk_dim + v_dim) + 8),
        4 * layout.block * summed_qk,
        2 * keys * (qk_dim + v_dim) + written,
    )
    main = Compute("main", tiles, costs, layout.ctas, traffic, False, overlaps=chip.arch == "sm90")
    if call.deterministic:  # dK and dV have a counter each, so their turns overlap
        owners = tiles.stream // parts * keys + positions_of(layout, call)
        main = main._replace(ordered=True, own_sums=(owners, 4 * layout.tile * summed_qk))
    return [
        *(Transfer("clear", size) for size in sums),
        *[Transfer("clear", 0)] * (call.deterministic * (1 + len(sums))),  # the counters
        *tables * 2,
        Transfer("prepare", queries * (4 * v_dim + 4 * summed_qk + 12), overlaps=True),
        main,
        Transfer("finish", queries * (4 * summed_qk + 2 * qk_dim), reused=queries * 4 * summed_qk),
        *(Transfer("finish", 1.5 * size) for size in sums),
    ]


def _has_dq_apart(call: Workload, arch: str) -> bool:
    """In the early releases."""
    return arch != "sm90" and call.dims == (256, 256)


def _with_dq_apart(call: Workload, layout: Layout, key_tiles: Tiles, costs: probes.Measured) -> list[Stage]:
    """Today's release lacks these two kernels. They share its one kernel's time, by their 4 and 3 MMAs."""
    (queries, keys), row = call.rows, 2 * sum(call.dims)
    query_tiles = tiles_of(layout._replace(kind="forward", loop=1), call)

    def kernel(name: str, tiles: Tiles, share: float, once: float) -> Compute:
        shared = {each: (hits.scaled(share), misses.scaled(share)) for each, (hits, misses) in costs.items()}
        return Compute(name, tiles, shared, layout.ctas, Traffic(layout.block * row, 0, once), False)

    return [
        Transfer("prepare", queries * row),
        kernel("dq", query_tiles, 3 / 7, 1.5 * queries * row),
        kernel("main", key_tiles, 4 / 7, 2 * keys * row),
    ]


def _costs(
    call: Workload, kind: Pass, config: Any, layout: Layout, chip: Chip, scenarios: Sequence[Assumed]
) -> Any:
    group, pack = call.heads[0] // call.heads[1], layout.pack
    if kind == "forward":
        config = dataclasses.replace(config, lpt_global=False)  # it changes only the order
        shapes = probes.Shapes(call._replace(heads=(pack, 1)), True, -(-layout.tile // pack), layout.block)
        workloads = [shapes.long(), shapes.short()]
    else:  # a CTA has one tile, so a short tile hides no less than a long one
        heads = pack * min(group // pack, 2), 1
        shapes = probes.Shapes(call._replace(heads=heads), False, layout.tile, layout.block // pack)
        workloads = [
            shapes.long(square=True),
            *[shapes.short()] * (call.band[0] is not None or shapes.is_uneven),
        ]
    alone = kind == "backward" and not call.deterministic

    def small(workload: Workload) -> probes.Small:
        tiles = tiles_of(Layout.of(kind, config, workload), workload)
        return probes.Small(workload, Tiles(*(each[:1] for each in tiles)) if alone else tiles)

    code = repr((metadata.version("flash-attn-4"), kernel_cache.tools(), chip.arch, kind, config))
    run = partial(library(chip.arch).main_launch, kind, config=config, first_tile_only=alone)
    return probes.measure(code, run, [small(each) for each in workloads], chip, scenarios)
