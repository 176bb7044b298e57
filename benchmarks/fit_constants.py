"""Fits the cycle model's constants to FlashAttention-4's measured times, for `warploom/timing/chips.py`."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import measured_times
import numpy as np
from calibrate import summary
from modelled_calls import OURS, Libraries, Unmodelled

from warploom.timing import call
from warploom.timing.chips import GPUS, Assumed

# A launch's cycles are nearly linear in these, so a step in each stands in for all values.
_STEPS = {"l2_latency": -150, "cta_launch": -1000, "tile_start": 1000}
_SCENARIOS = [Assumed(), *(Assumed()._replace(**{x: getattr(Assumed(), x) + dx}) for x, dx in _STEPS.items())]
_FITTED_CHIPS = "H200", "GB200"
_PULL = 0.03  # towards the starting values, so that a constant which the times say nothing of stays put
Constants = dict[str, float]


class Row(NamedTuple):
    measured: measured_times.Measured
    seconds: float
    loads: list[list[call.Load]]  # under each of the scenarios

    @property
    def family(self) -> tuple[object, ...]:
        """Rows that differ only in their lengths."""
        _, each, kind, chip, _ = self.measured
        return chip.name, kind, each.heads, each.dims, each.band, each.deterministic

    @property
    def is_held(self) -> bool:
        return self.measured.call.dims in ((128, 128), (256, 256))

    def ratio(self, constants: Constants) -> float:
        chip = self.measured.chip
        shared = {name: constants[name] for name in ("burst_gain", "burst_seconds")}
        chip = chip._replace(
            hertz=constants[f"{chip.name} hertz"],
            power=chip.power._replace(idle_gain=constants[f"{chip.name} idle_gain"], **shared),
        )
        moves = [(constants[name] - getattr(Assumed(), name)) / step for name, step in _STEPS.items()]
        loads = [
            load._replace(cycles=load.cycles + np.dot(moves, [each.cycles - load.cycles for each in moved]))
            for load, *moved in zip(*self.loads, strict=True)
        ]
        return sum(call.times_of(loads, chip, self.measured.hertz)) / self.seconds


def present() -> Constants:
    constants = {name: getattr(Assumed(), name) for name in _STEPS}
    for chip in map(GPUS.get, _FITTED_CHIPS):
        constants |= {f"{chip.name} hertz": chip.hertz, f"{chip.name} idle_gain": chip.power.idle_gain}
    return constants | {"burst_gain": chip.power.burst_gain, "burst_seconds": chip.power.burst_seconds}


def fit(rows: Sequence[Row]) -> Constants:
    """Least squares on logarithms, by damped Gauss-Newton steps. Rows of rare dims count half."""
    start = present()

    def constants(logs: np.ndarray) -> Constants:
        return dict(zip(start, np.exp(logs) * list(start.values()), strict=True))

    def errors(logs: np.ndarray) -> np.ndarray:
        tried = constants(logs)
        return np.r_[[np.log(row.ratio(tried)) / (2 - row.is_held) for row in rows], _PULL * logs]

    logs = np.zeros(len(start))
    for _ in range(8):
        here = errors(logs)
        slopes = np.array([errors(logs + 0.01 * unit) - here for unit in np.eye(len(logs))]).T / 0.01
        logs -= np.clip(0.7 * np.linalg.lstsq(slopes, here)[0], -0.3, 0.3)
    return constants(logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, help="as calibrate.py takes them")
    rows = []
    with Libraries() as libraries:
        for written in measured_times.read_or_exit(parser, parser.parse_args().times):
            with suppress(ValueError, Unmodelled):
                each, time = measured_times.parse(written), measured_times.milliseconds(written)
                if time and each.library != OURS and each.chip.name in _FITTED_CHIPS:
                    stages = libraries.stages(each.library, each.call, each.kind, each.chip, _SCENARIOS)
                    loads = [call.loads_of(stages, each.chip._replace(assumed=x)) for x in _SCENARIOS]
                    rows.append(Row(each, time / 1e3, loads))
    if not rows:
        parser.error(f"no row is a time of FlashAttention-4 on {' or '.join(_FITTED_CHIPS)}")
    fitted, unseen = fit(rows), []
    for name, value in present().items():
        print(f"{name:18} is {value:<9.3g} and fits as {fitted[name]:.3g}")
    print(summary("Dims 128 and 256", [row.ratio(fitted) for row in rows if row.is_held]), flush=True)
    for family in dict.fromkeys(row.family for row in rows if row.is_held):
        blind = fit([row for row in rows if row.family != family])
        unseen += [row.ratio(blind) for row in rows if row.family == family]
    print(summary("The same, each shape by a fit that has not seen it", unseen))


if __name__ == "__main__":
    main()
