"""Run `warploom verify` from this pack, within eight minutes. Other arguments, such as --only, go to it."""

# scripts/pack.py puts this in the pack as run.py. An older Python must get as far as the version check.

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SECONDS = 450  # which leaves half a minute to start and to stop
FAILED_RUN = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--emulate", action="store_true", help="rehearse on the CPU, at small sizes")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="a folder for the report")
    parser.add_argument("--no-limit", action="store_true", help="take as long as it needs")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these steps alone")
    arguments, others = parser.parse_known_args()
    pack, python = json.loads((HERE / "pack.json").read_text()), f"3.{sys.version_info.minor}"
    if python != pack["python"]:
        remedy = f"run it with python{pack['python']}, or pack it again with --python {python}"
        print(
            f"this pack needs Python {pack['python']}, and this is Python {python}: {remedy}", file=sys.stderr
        )
        return FAILED_RUN

    only = arguments.only or pack["only"]
    flags = ["--json", str(arguments.results / "verify.json"), *(["--only", *only] if only else [])]
    flags += ["--emulate", pack["arch"]] if arguments.emulate else []
    flags += [] if arguments.no_limit else ["--seconds", str(SECONDS)]
    paths = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
    variables = dict(os.environ, PYTHONPATH=paths, WARPLOOM_BUNDLE=str(HERE / "bundle"))
    # -P keeps a checkout in the current folder from taking the pack's place.
    command = [sys.executable, "-P", "-u", "-m", "warploom", "verify", *flags, *others]
    try:
        arguments.results.mkdir(parents=True, exist_ok=True)
        return run_and_log(command, variables, arguments.results / "verify.txt")
    except OSError as error:
        print(f"cannot write the report in {arguments.results} ({error}): choose --results", file=sys.stderr)
        return FAILED_RUN


def run_and_log(command: list, variables: dict, path: Path) -> int:
    with path.open("wb", buffering=0) as log:
        process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        while True:
            try:
                chunk = process.stdout.read1(4096)
            except KeyboardInterrupt:  # the command has had it too, and has a report to give
                continue
            if not chunk:
                return process.wait()
            log.write(chunk)
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
