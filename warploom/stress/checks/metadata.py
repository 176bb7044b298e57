"""Packed calls with wrong or unusual lengths. An error is a right answer to each."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from warploom.harness.allocator import NAN_BYTE
from warploom.stress.case import Case
from warploom.stress.checks.memory import surround
from warploom.stress.inputs import Packing
from warploom.stress.scoring import judge
from warploom.stress.subject import Subject
from warploom.stress.verdict import Finding, Verdict

_TOKENS = 256
_WRONG_OFFSETS = {
    "past-the-end": [0, 256, 512, 768],
    "decreasing": [0, 200, 100, 256],
    "negative": [-1, 256],
}


def _wrong_offsets(offsets: list[int], subject: Subject) -> Verdict:
    """They have no meaning, but the call must stay in bounds and write all of its results."""
    inputs = subject.packed([_TOKENS], causal=True).map(partial(surround, margin=2 * _TOKENS))
    assert inputs.packing
    wrong = inputs.packing.cu_seqlens_q.new_tensor(offsets)
    results = subject.attend(inputs._replace(packing=Packing(wrong, wrong, _TOKENS, _TOKENS)), fill=NAN_BYTE)
    cause = "holds NaN from outside the inputs, or from a buffer that was not written"
    broken = [name for name, x in results.items() if not x.isfinite().all()]
    return Verdict([Finding("non-finite", f"{name} {cause}") for name in broken])


def _offsets_as(change: Callable[[Tensor], Tensor], packing: Packing) -> Packing:
    return packing._replace(
        cu_seqlens_q=change(packing.cu_seqlens_q), cu_seqlens_k=change(packing.cu_seqlens_k)
    )


_UNUSUAL: dict[str, Callable[[Packing], Packing]] = {
    "offsets/int64": partial(_offsets_as, Tensor.long),
    "offsets/strided": partial(_offsets_as, lambda x: x.repeat_interleave(2)[::2]),
    "offsets/on-the-cpu": partial(_offsets_as, Tensor.cpu),
    "small-maximum": lambda packing: packing._replace(max_seqlen_q=128, max_seqlen_k=128),
}


def _unusual(change: Callable[[Packing], Packing], subject: Subject) -> Verdict:
    """The meaning is clear, so a result must be the right one."""
    inputs = subject.packed([300, 20], causal=True)
    assert inputs.packing
    results = subject.attend(inputs._replace(packing=change(inputs.packing)), fill=NAN_BYTE)
    return judge(inputs, results, subject.settings.budget)


_CHECKS = {
    **{f"offsets/{name}": partial(_wrong_offsets, offsets) for name, offsets in _WRONG_OFFSETS.items()},
    **{name: partial(_unusual, change) for name, change in _UNUSUAL.items()},
}
CASES = [Case(f"metadata/{name}", check, may_refuse=True, process="child") for name, check in _CHECKS.items()]
