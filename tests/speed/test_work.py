"""Small tiles where large ones would be mostly empty, and the benchmarks' own code."""

import json

import pytest

from tests.dropin.inputs import run_python
from tests.kernels.cases import PACKED, WINDOW
from warploom.timing.work import useful_flops, visible_scores


def waste(emulator, case, dim, batch, length, left=None):
    """Issued over useful MMA work, for each pass."""
    case.check(emulator)
    issued = [launch.mma_flops for launch in emulator.launches if launch.mma_flops]
    useful = [
        batch * useful_flops(kind, visible_scores(length, length, left, 0), dim, dim)
        for kind in ("forward", "backward")
    ]
    return [a / b for a, b in zip(issued, useful, strict=True)]


def test_a_narrow_window(emulator):
    assert max(waste(emulator, WINDOW.case(768, 768, heads=1, window_size=(127, 0)), 64, 1, 768, 127)) <= 2.05


def test_many_short_sequences(emulator):
    assert max(waste(emulator, PACKED.case([34] * 16, [34] * 16, heads=1), 128, 16, 34)) <= 14


def test_the_short_kernels_take_a_long_sequence_among_short_ones(machine):
    PACKED.case([1] * 15 + [200], [2] * 15 + [290], heads=1).check(machine)
    assert all(spec.short for spec in machine.specs)


@pytest.mark.wide
def test_the_gpu_benchmark_checks_times_and_draws_every_suite(tmp_path):
    files = tmp_path / "rows.json", tmp_path / "rows.png"
    chosen = ["--emulate", "sm90", "--dims", "64", "--masks", "causal"]
    printed = run_python("benchmarks/attention_gpu.py", *chosen, "--json", files[0], "--plot", files[1])
    rows = json.loads(files[0].read_text())["rows"]
    assert len(rows) == printed.count("| 64 |") == 12
    assert all(0 < row["errors"]["warploom"] < 0.04 for row in rows)
    assert rows[0]["seconds"].keys() == {"warploom", "flash SDPA"}
    assert files[1].stat().st_size > 10_000
