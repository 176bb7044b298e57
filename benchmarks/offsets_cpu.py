"""The cumulative sums on a CPU, beside FBGEMM's C++ ops, which do not check for overflow."""

from functools import partial

import fbgemm_gpu  # noqa: F401  (registers torch.ops.fbgemm)
import torch
from cpu_timing import best_times, describe_machine

import warploom

MILLION, TIME_LIMIT = 2**20, 1.5


def report(kind: str, dtype: torch.dtype, shape: tuple[int, ...]) -> float:
    lengths = torch.randint(0, 2048, shape, dtype=dtype)
    calls = {
        "ours": partial(getattr(warploom, f"{kind}_cumsum"), lengths),
        "FBGEMM": partial(getattr(torch.ops.fbgemm, f"asynchronous_{kind}_cumsum"), lengths),
    }
    if not torch.equal(*(call() for call in calls.values())):
        raise SystemExit(f"{kind}_cumsum differs from FBGEMM's for {dtype} {shape}")
    ours, theirs = best_times(calls, rounds=300).values()
    label = f"{kind:9} {dtype!s:11} {shape!s:12}"
    print(f"  {label} {ours * 1e6:7.1f} us  FBGEMM {theirs * 1e6:7.1f} us  ratio {ours / theirs:.2f}")
    return ours / theirs


def main() -> None:
    print(describe_machine())
    torch.manual_seed(0)
    for shape in ((0,), (1024,), (65536,), (64, 1024)):
        report("complete", torch.int32, shape)
    ratios = [report("complete", dtype, (MILLION,)) for dtype in (torch.int32, torch.int64)]
    for kind in ("inclusive", "exclusive"):
        report(kind, torch.int32, (MILLION,))
    if max(ratios) > TIME_LIMIT:
        raise SystemExit(f"complete_cumsum is over {TIME_LIMIT} times FBGEMM's time at a million elements")


if __name__ == "__main__":
    main()
