"""A kernel's costs for the cycle model. They and the traces behind them are kept on disk."""

import hashlib
import json
import re
import statistics
import zlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

from warploom.emulator import ptx, trace
from warploom.emulator.launch import Launch
from warploom.harness.workload import Workload
from warploom.kernels.spec import round_up
from warploom.store import cache as kernel_cache
from warploom.store.files import read_limited, write_atomically
from warploom.timing import chips, costs, simulation, steps, tiles
from warploom.timing.chips import Assumed, Chip
from warploom.timing.tiles import Costs, Probe, Tiles

_INTERIOR = 8  # blocks in a long tile
_SHORT_TILES, _SPARE_ROWS = 4, 9
_MOST_BYTES = 2**27
_EVENTS = {kind.__name__: kind for kind in get_args(trace.Event)}


Measured = dict[Assumed, tuple[Costs, Costs]]  # if all loads hit L2, and if all miss


class Small(NamedTuple):
    """A run that stands in for a call."""

    workload: Workload
    tiles: Tiles
    splits: int = 1
    sweeps: Sequence[int] = (1,)


class Shapes(NamedTuple):
    """Small calls with the options of a large one, for a kernel whose tiles have so many positions."""

    call: Workload
    by_queries: bool
    tile: int
    block: int

    def long(self, square: bool = False, splits: int = 1) -> Workload:
        """Two long tiles. If the diagonal starts at the tiles' own end, they need a `square`."""
        tile, block, left = self.tile, self.block, self._left
        is_masked = left is not None or self.call.options.get("causal", False)
        other = round_up(_INTERIOR * block + is_masked * tile, block)
        own = other if square and is_masked else 2 * tile // splits
        if self.by_queries and not square:
            other = max(other, own) + is_masked * (tile // block * block)
        return self._resized(own, other, 1, None if left is None else _INTERIOR * block - 1)

    def short(self, splits: int = 1) -> Workload:
        """Several of the shortest tiles that the call can have. In a ragged batch those are partial."""
        if self._left is not None and self._left < _INTERIOR * self.block:
            length = round_up(_SHORT_TILES // splits * self.tile + self._left, self.tile)
            return self._resized(length, length, 1, self._left)
        other = self.tile if self._left is not None or self.call.options.get("causal") else 2 * self.block
        sizes = self.tile, other
        if self.is_uneven:
            usual = (statistics.median_low(side) for side in zip(*self.call.lengths, strict=True))
            own_first = list(usual)[:: 1 if self.by_queries else -1]
            sizes = min(sizes[0] - _SPARE_ROWS, own_first[0]), min(sizes[1] - _SPARE_ROWS, own_first[1])
        return self._resized(*sizes, _SHORT_TILES // splits, self._left)

    @property
    def is_uneven(self) -> bool:
        return self.call.packed and any(len_k % 64 for _, len_k in self.call.lengths)

    def edges(self, splits: int = 1) -> Workload:
        """A long tile of keys that has only the diagonal, for many query heads."""
        heads = splits * max(_INTERIOR * self.block // self.tile, 2)
        return self._resized(self.tile, self.tile, 1, self._left)._replace(heads=(heads, 1))

    @property
    def _left(self) -> int | None:
        return self.call.band[0]

    def _resized(self, own: int, other: int, batch: int, left: int | None) -> Workload:
        options = {**self.call.options, **({} if left is None else {"window_size": (left, 0)})}
        lengths = (own, other) if self.by_queries else (other, own)
        return self.call._replace(
            lengths=(lengths,) * batch, options=options, listed=self.call.listed and other
        )


def digest(code: str) -> str:
    """Of PTX without its line information, which changes with a comment or the checkout's path."""
    bare = re.sub(r"(?m)^\s*\.(loc|file)\s.*\n", "", code.partition(".section")[0])
    return hashlib.sha256(bare.encode()).hexdigest()


def measure(
    code: str,
    run: Callable[[Workload], Launch],
    smalls: Sequence[Small],
    chip: Chip,
    scenarios: Sequence[Assumed],
    masked: Small | None = None,
) -> Measured:
    """`code` is the kernel's PTX, or else all that decides it. `run` traces the kernel."""
    workloads = [each.workload for each in (*smalls, masked) if each]

    @cache
    def probe(index: int) -> Probe:
        small = masked if masked and index == len(smalls) else smalls[index]
        key = code, small.workload, *[small.splits] * (small.splits > 1), _source(trace)
        return Probe(
            _decode(_kept("trace", key, lambda: _encode(run(small.workload)))), small.tiles, small.sweeps
        )

    def read_off(assumed: Assumed) -> list[Costs]:
        probes, edges = [probe(index) for index in range(len(smalls))], masked and probe(len(smalls))
        return [tiles.costs_of(probes, edges, chip._replace(assumed=assumed), each) for each in (False, True)]

    counts = [(each.tiles.steps.tolist(), each.tiles.edges.tolist()) for each in smalls]
    found = {}
    for assumed in scenarios:
        key = code, workloads, counts, _model_of(chip._replace(assumed=assumed))
        hits, misses = _kept("costs", key, lambda assumed=assumed: read_off(assumed))  # type: ignore[misc]
        found[assumed] = Costs(*hits), Costs(*misses)
    return found


def cycles(code: str, run: Callable[[Workload], Launch], workload: Workload, chip: Chip) -> float:
    """Of a whole small run, if all loads miss L2."""

    def simulate() -> float:
        kept = _kept("trace", (code, workload, _source(trace)), lambda: _encode(run(workload)))
        return simulation.simulate(_decode(kept), chip, misses=True).cycles

    return float(_kept("cycles", (code, workload, _model_of(chip)), simulate))


def _model_of(chip: Chip) -> tuple[object, ...]:
    """All that the time of a trace depends on."""
    sm = chip.arch, chip.special_function_cycles, chip.mma_latency, chip.shared_latency
    return _source(chips, costs, simulation, steps, tiles), sm, chip.assumed.within_an_sm()


@cache
def _source(*modules: Any) -> str:
    return hashlib.sha256(b"".join(Path(each.__file__).read_bytes() for each in modules)).hexdigest()


def _kept(what: str, key: object, make: Callable[[], Any]) -> Any:
    """A file that is damaged, or a folder that cannot be written, only costs time."""
    path = kernel_cache.folder() / "timing" / f"{what}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
    with suppress(OSError, ValueError, zlib.error):
        return json.loads(zlib.decompress(read_limited(path, _MOST_BYTES)))
    text = json.dumps(make(), default=int)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, zlib.compress(text.encode(), 1))
    return json.loads(text)


def _encode(launch: Launch) -> dict[str, Any]:
    """Signals become numbers."""
    numbers: dict[Hashable, int | None] = {None: None}

    def number(signal: Hashable) -> int | None:
        return numbers.setdefault(signal, len(numbers))

    def plain(event: Any) -> Any:
        if isinstance(event, int):
            return event
        if "signal" in event._fields:
            event = event._replace(signal=number(event.signal))
        elif "signals" in event._fields:
            event = event._replace(signals=[number(each) for each in event.signals])
        return type(event).__name__, *event

    warps = [(*warp[:3], [plain(each) for each in warp.events]) for warp in launch.trace]
    return {"name": launch.name, "ptx": launch.ptx, "warps": warps}


def _decode(kept: dict[str, Any]) -> Launch:
    statements = ptx.parse(kept["ptx"])[kept["name"]].statements

    def event(each: Any) -> Any:
        return each if type(each) is int else _EVENTS[each[0]](*each[1:])

    warps = [
        trace.WarpTrace(cluster, rank, warp, statements, list(map(event, events)))
        for cluster, rank, warp, events in kept["warps"]
    ]
    return Launch(kept["name"], kept["ptx"], b"", (), (), trace=warps)
