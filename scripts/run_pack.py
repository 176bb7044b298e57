"""Run a pack's checks and timings, within eight minutes. scripts/pack.py puts this in it as `run.py`."""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# The most that each step may take. Together they stay under eight minutes.
SECONDS = {"info": 45, "checks": 300, "timings": 120}
INFO = """
import sys, warploom.cli, warploom.commands.selection as selection
arch, needs_gpu = sys.argv[1:]
status = warploom.cli.main(["info", "--arch", arch, "--dims", "64", "--layouts", "dense"])
missing = needs_gpu == "True" and arch not in selection.local_architectures()
sys.exit(f"this machine has no {arch} GPU: to rehearse, pass --emulate" if missing else status)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="rehearse on the CPU, with tiny timed shapes")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="a folder for the logs")
    parser.add_argument("--no-limit", action="store_true", help="let every step take as long as it needs")
    arguments = parser.parse_args()
    plan, results = read_plan(), arguments.results.resolve()
    results.mkdir(parents=True, exist_ok=True)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE / "site")]),
        "PYTHONUNBUFFERED": "1",
        "WARPLOOM_BUNDLE": str(HERE / "bundle"),
        **({"CUDA_VISIBLE_DEVICES": ""} if arguments.emulate else {}),
    }
    timed = ["--suites", "dense", "--lengths", 1024, 4096, 16384]
    timed += ["--dims", *plan["dims"], "--masks", *plan["masks"], "--json", results / "timings.json"]
    steps = {
        "info": ["-c", INFO, plan["arch"], not arguments.emulate],
        "checks": ["-m", "pytest", "-p", "run", "-q", "-rs", "--tb=short", *plan["checks"]],
        "timings": ["benchmarks/attention_gpu.py", *timed, *["--emulate", plan["arch"]] * arguments.emulate],
    }
    passed = True
    for name, command in steps.items():
        start, limit = time.monotonic(), None if arguments.no_limit else SECONDS[name]
        status = run_step([sys.executable, *map(str, command)], environment, results / f"{name}.txt", limit)
        seconds = time.monotonic() - start
        verdict = "passed" if status == 0 else "ran out of time" if limit and seconds >= limit else "FAILED"
        print(f"== {name} {verdict} in {seconds:.0f} s", flush=True)
        passed &= status == 0
        if name == "info" and not passed:
            break
    return int(not passed)


def read_plan() -> dict[str, Any]:
    return json.loads((HERE / "plan.json").read_text())


def run_step(command: list[str], environment: dict[str, str], log: Path, limit: float | None) -> int:
    """In a process of its own, since nothing else stops a kernel that hangs."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with log.open("w") as file, subprocess.Popen(command, cwd=HERE, env=environment, **pipes) as process:
        timer = threading.Timer(limit or threading.TIMEOUT_MAX, process.kill)
        timer.daemon = True
        timer.start()
        for line in process.stdout:
            print(line, end="", flush=True)
            file.write(line)
        timer.cancel()
    return process.returncode


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    """As a pytest plugin: keep the tests that run on a GPU of the pack's architecture."""
    arch = read_plan()["arch"]
    kept = [each for each in items if "machine" in each.fixturenames and each.callspec.params["arch"] == arch]
    config.hook.pytest_deselected(items=[each for each in items if each not in kept])
    items[:] = kept


if __name__ == "__main__":
    sys.exit(main())
