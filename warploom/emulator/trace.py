"""What each warp did, in order, for a model of time. The emulator itself knows nothing of time.

A *signal* names something that happens once, such as an mbarrier's phase or the end of one MMA.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from warploom.emulator.ptx import Statement
from warploom.emulator.values import Array

BANKS, BANK_BYTES, SECTOR_BYTES, LINE_BYTES = 32, 4, 32, 128


class Arrive(NamedTuple):
    signal: Hashable
    remote: bool = False


class Await(NamedTuple):
    signal: Hashable


class Multiply(NamedTuple):
    """One wgmma of a warp, or one tcgen05.mma of these CTAs. A tcgen05.cp is one with no columns."""

    columns: int
    shared_bytes: int  # read in each CTA
    ranks: tuple[int, ...]
    signal: Hashable = None
    folded: bool = False  # an SM's 64 rows lie on 128 lanes, and so take half the time


class Commit(NamedTuple):
    """An arrival that follows the warp's MMAs so far."""

    signal: Hashable


class Copy(NamedTuple):
    """By TMA. A store has two signals: it has read shared memory, and it has written global memory."""

    size: int
    signals: tuple[Hashable, ...]
    source: int | None  # the rank of the CTA that is read, or None for global memory
    target: int | None


class Gather(NamedTuple):
    """One cp.async of a warp. Lanes that only write zeros touch no line."""

    lines: int
    sectors: int
    wavefronts: int


class Landed(NamedTuple):
    """The warp's cp.async so far are in shared memory: the end of a group, or an arrival on an mbarrier."""

    signal: Hashable
    arrives: bool = False


class SharedAccess(NamedTuple):
    wavefronts: int
    conflicts: int  # wavefronts beyond the fewest that could move these words
    is_load: bool
    remote: bool = False


class GlobalAccess(NamedTuple):
    sectors: int
    is_load: bool


Event = Arrive | Await | Multiply | Commit | Copy | Gather | Landed | SharedAccess | GlobalAccess


class WarpTrace(NamedTuple):
    cluster: int  # in the order of their starts
    rank: int
    warp: int
    statements: list[Statement]
    events: list[int | Event]  # an int is the index of a statement. What that did follows it.


def shared_access(addresses: Array, size: int, is_load: bool, remote: bool = False) -> SharedAccess:
    """The lanes go in groups of 128 bytes, unless they name so few words that one wavefront holds all."""
    words = addresses[:, None] // BANK_BYTES + np.arange(max(size // BANK_BYTES, 1))
    lanes = BANKS // words.shape[1]
    groups = [words] if _depth(words) == 1 else [words[n : n + lanes] for n in range(0, len(words), lanes)]
    wavefronts = sum(map(_depth, groups))
    return SharedAccess(wavefronts, wavefronts - len(groups), is_load, remote)


def global_access(addresses: Array, is_load: bool) -> GlobalAccess:
    return GlobalAccess(len(np.unique(addresses // SECTOR_BYTES)), is_load)


def gather(sources: Array, targets: Array, size: int) -> Gather:
    lines, sectors = (len(np.unique(sources // each)) for each in (LINE_BYTES, SECTOR_BYTES))
    return Gather(lines, sectors, shared_access(targets, size, is_load=False).wavefronts)


def _depth(words: Array) -> int:
    return int(np.bincount(np.unique(words) % BANKS).max())
