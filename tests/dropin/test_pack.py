"""The offline pack, rehearsed in an environment that has only torch, numpy, pytest and what they require."""

import json
import os
import subprocess
import sysconfig
import tarfile
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.dropin.inputs import run_python
from warploom.interface.targets import ARCHITECTURES


def bare_environment(folder):
    venv.create(folder, symlinks=True)
    site, wanted = Path(sysconfig.get_path("purelib", vars={"base": folder})), ["torch", "numpy", "pytest"]
    for name in wanted:  # which grows
        distribution = metadata.distribution(name)
        required = map(Requirement, distribution.requires or [])
        wanted += {r.name for r in required if not r.marker or r.marker.evaluate({"extra": ""})} - {*wanted}
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin" / "python"


@pytest.mark.wide
def test_a_pack_runs_its_checks_and_timings_on_a_bare_machine(tmp_path):
    arch, archive = ARCHITECTURES[0], tmp_path / "pack.tar.gz"
    run_python("scripts/pack.py", "--arch", arch, "--quick", "--output", archive)
    assert archive.stat().st_size < 60e6
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    python, pack = bare_environment(tmp_path / "bare"), tmp_path / f"warploom-{arch}"

    def run(*arguments):
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        return subprocess.run(
            [python, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
        )

    refused = run(pack / "run.py")
    assert (refused.returncode, f"no {arch} GPU" in refused.stdout) == (1, True), refused.stdout
    rehearsal = run(pack / "run.py", "--emulate")
    assert rehearsal.returncode == 0, rehearsal.stdout[-4000:]
    assert "nvidia-cutlass-dsl  not installed" in rehearsal.stdout
    assert " passed" in (pack / "results" / "checks.txt").read_text()
    _, row = json.loads((pack / "results" / "timings.json").read_text())["rows"]
    assert 0 < row["errors"]["warploom"] < 0.01
