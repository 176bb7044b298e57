"""The pack and `warploom verify` on the mock, as a GPU machine runs them."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests.dropin.inputs import finish, run_python, start_python
from tests.launch import planted
from tests.mock_cuda import HERE

# A Python with torch and numpy alone. The Makefile makes it.
BARE = os.environ["BARE_PYTHON"]


def test_a_pack_passes_on_a_machine_with_another_python_and_no_dsl(arch, tmp_path):
    version = subprocess.check_output(
        [BARE, "-c", "import sys; print(*sys.version_info[:2], sep='.')"], text=True
    )
    archive, run = tmp_path / "pack.tar.gz", tmp_path / f"warploom-{arch}" / "run.py"
    size = ["--quick"] * ("WHOLE_PACK" not in os.environ)
    packing = "scripts/pack.py", "--arch", arch, "--python", version.strip(), "--output", archive, *size
    finish(start_python(*packing, LD_PRELOAD="", PYTHONPATH=HERE.parents[1]), 3600)
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
        assert not [name for name in files.getnames() if "/tests/" in name and "/site/" not in name]

    variables = {name: os.environ[name] for name in ("PATH", "LD_PRELOAD", "OMP_NUM_THREADS")}
    variables |= {"HOME": tmp_path, "PYTHONPATH": HERE / "site", "MOCK_GPUS": arch[2:]}
    done = subprocess.run(
        [BARE, run, "--no-limit"], env=variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (run.parent / "results" / "verify.txt").read_text() == done.stdout
    report = json.loads((run.parent / "results" / "verify.json").read_text())
    assert report["machine"]["nvidia-cutlass-dsl"] == "not installed"
    assert {each["status"] for each in report["rungs"]} == {"passed"}
    timed = {
        each["name"].rpartition("/")[2].partition("-")[0] for each in report["timings"] if each["figures"]
    }
    assert timed == {"warploom", "cuDNN", "FA4", "config"}

    other = subprocess.run([sys.executable, run], capture_output=True, text=True, check=False)
    assert (other.returncode, f"needs Python {version.strip()}" in other.stderr) == (2, True)


def test_a_real_hang_and_a_sticky_fault_cost_one_rung_each(tmp_path):
    only = ["plain-128", "bottom-right", "causal-128", "time/llama-8b-4k", "time/equal-heads-8k-no-mask"]
    planted.make_bundle(tmp_path / "bundle", "sm90", only)
    flags = "--timeout", 30, "--json", tmp_path / "report.json", "--only", *only
    process = start_python("-m", "warploom", "verify", *flags, WARPLOOM_BUNDLE=tmp_path / "bundle")
    printed = process.communicate(timeout=1800)[0]
    assert process.returncode == 1
    report = planted.check_report(tmp_path / "report.json", printed)
    assert "no answer in 30 s" in printed
    assert "cudaErrorIllegalAddress" in printed
    assert {each["status"] for each in report["timings"] if each["name"].endswith("cuDNN")} == {"passed"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"MOCK_GPUS": 80}, "found Mock GPU 8.0: no kernels"), ({"MOCK_DRIVER": 12040}, "update the driver")],
)
def test_a_machine_that_cannot_run_it_is_told_why(variables, message):
    process = start_python("-m", "warploom", "verify", **variables)
    assert message in process.communicate(timeout=600)[1]
    assert process.returncode == 2


def test_steps_have_processes_of_their_own_where_no_fork_can_use_cuda(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        (HERE / "site/sitecustomize.py").read_text() + "torch.cuda.init()\n"
    )
    paths = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    assert "1 passed" in run_python(
        "-m", "warploom", "verify", "--only", "plain-128/forward", PYTHONPATH=paths
    )
