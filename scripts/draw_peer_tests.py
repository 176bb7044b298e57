"""Runs random cases of FlashAttention's own tests, unedited, through `compat.install` on a CPU.

    python scripts/draw_peer_tests.py CHECKOUT --draws 100

CHECKOUT is a clone of Dao-AILab/flash-attention. Its tests for FlashAttention-4 import helpers from the
`flash-attn-4` package, which the `peers` extra installs. A draw picks one of a peer's test functions, and
then a value for each of its parameters.
"""

import argparse
import contextlib
import importlib.util
import io
import math
import random
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import warploom
from warploom import compat

Test = Callable[..., None]

# The tests of score_mod, mask_mod and block sparsity are left out: warploom refuses those options.
FILES = {
    "fa2": ["tests/test_flash_attn.py"],
    "fa3": ["hopper/test_flash_attn.py"],
    "fa4": [f"tests/cute/test_flash_attn{end}.py" for end in ("", "_varlen", "_fast", "_combine")],
}
CAPABILITIES = {"fa2": (9, 0), "fa3": (9, 0), "fa4": (10, 0)}  # of the GPU on which each skips least
# These call a compiled extension, or look at the peer's operators, compiler, kernel cache or scheduler.
INTERNAL = {
    "test_flash_attn_generator_arg_must_be_none",
    "test_flash3_bw_compatibility",
    "test_flash_attn_cache_separates_broadcast_layouts",
    "test_flash_attn_varlen_tensor_max_seqlen_reuses_fwd_cache",
    "test_flash_attn_varlen_cumsum_metadata_paths",
    "test_splitkv_forwards_explicit_arch",
    "test_flash_attn_combine_dynamic_splits_and_semaphore",
}
TOO_LARGE = {"fa3": "test_flash_attn_race_condition"}  # it allocates 70 GB
_MOST_SLOW = 4  # after so many slow cases, a function is drawn no more


class TooSlow(BaseException):
    pass


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(x: Any) -> Any:
            return "cpu" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x

        if function is torch.Tensor.cuda:
            return args[0]
        return function(*map(moved, args), **{name: moved(x) for name, x in (kwargs or {}).items()})


@contextlib.contextmanager
def as_if_on_a_gpu(capability: tuple[int, int]) -> Iterator[None]:
    answers = {
        "get_device_capability": capability,
        "get_device_properties": SimpleNamespace(total_memory=80 * 2**30, multi_processor_count=132),
        "synchronize": None,
        "empty_cache": None,
    }
    functions = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    with mock.patch.multiple(torch.cuda, **functions), OnTheCpu():
        yield


def tests_in(path: Path) -> dict[str, Test]:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader  # noqa: PT018
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys, "path", [*sys.path, str(path.parent)]):
        spec.loader.exec_module(module)
    own = {name: x for name, x in vars(module).items() if name.startswith("test_") and name not in INTERNAL}
    return {f"{path.stem}::{name}": test for name, test in own.items() if not is_skipped(test)}


def marks(test: Test, name: str) -> list[pytest.Mark]:
    return [mark for mark in getattr(test, "pytestmark", ()) if mark.name == name]


def is_skipped(test: Test) -> bool:
    return bool(marks(test, "skip")) or any(mark.args[0] for mark in marks(test, "skipif"))


def draw(test: Test, generator: random.Random) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for names, choices in (mark.args for mark in marks(test, "parametrize")):
        names = names.replace(" ", "").split(",") if isinstance(names, str) else names
        choice = generator.choice(list(choices))
        values = choice.values if hasattr(choice, "marks") else choice if len(names) > 1 else [choice]
        arguments |= dict(zip(names, values, strict=True))
    return arguments


def cases_of(test: Test) -> int:
    return math.prod(len(list(mark.args[1])) for mark in marks(test, "parametrize"))


def scores_in(arguments: dict[str, Any]) -> int:
    length = arguments.get("seqlen", 1)
    return int(arguments.get("seqlen_q", length) * arguments.get("seqlen_k", length))


def give_up(*_: Any) -> NoReturn:
    raise TooSlow


def run(test: Test, arguments: dict[str, Any], seconds: int) -> tuple[str, str]:
    """The outcome, and the cause of a failure."""
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            test(**arguments)
    except TooSlow:
        return "too slow", ""
    except (pytest.skip.Exception, pytest.xfail.Exception):
        return "skipped", ""
    except (Exception, pytest.fail.Exception) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if "test_" in each.name]
        return "failed", f"line {frames[-1].lineno if frames else '?'}: {error!r:.200}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "passed", ""


def count(tests: dict[str, Test], options: argparse.Namespace) -> Counter[str]:
    """Draws until enough cases have passed or failed. No case is drawn twice."""
    generator, outcomes, seen = random.Random(options.seed), Counter[str](), set()
    slow, names = Counter[str](), sorted(tests)
    weights = [cases_of(tests[name]) if options.by == "case" else 1 for name in names]
    for _ in range(100 * options.draws):
        if outcomes["passed"] + outcomes["failed"] == options.draws:
            break
        (name,) = generator.choices(names, weights)
        arguments = draw(tests[name], generator)
        case = f"{name} {arguments}"
        if case in seen or scores_in(arguments) > options.most_scores or slow[name] == _MOST_SLOW:
            continue
        seen.add(case)
        outcome, cause = run(tests[name], arguments, options.seconds)
        outcomes[outcome] += 1
        slow[name] += outcome == "too slow"
        if outcome != "skipped":
            print(outcome, case, cause, flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--peers", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--draws", type=int, default=100, help="for each peer")
    parser.add_argument("--by", choices=["case", "function"], default="case", help="which are equally likely")
    parser.add_argument("--emulate", metavar="ARCH", help="run the kernels, and not the reference path")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-scores", type=int, default=2**16, help="bounds queries times keys")
    parser.add_argument(
        "--seconds", type=int, default=20, help="a case that needs more CPU time is not counted"
    )
    parser.add_argument("--only", default="", help="a part of the tests' names")
    options = parser.parse_args()
    compat.install(*FILES)
    for peer in options.peers:
        place = warploom.emulate(options.emulate) if options.emulate else contextlib.nullcontext()
        with as_if_on_a_gpu(CAPABILITIES[peer]), place:
            found = [tests_in(options.checkout / file) for file in FILES[peer]]
            tests = {name: test for each in found for name, test in each.items() if options.only in name}
            tests = {name: test for name, test in tests.items() if name.split("::")[1] != TOO_LARGE.get(peer)}
            print(f"{peer}:", dict(count(tests, options)), flush=True)


if __name__ == "__main__":
    main()
