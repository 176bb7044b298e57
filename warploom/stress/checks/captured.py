"""Cases from a user's own tensors. What a file leaves open is taken from the settings, or refused."""

import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.harness.child import Inapplicable
from warploom.stress import tensor_file
from warploom.stress.case import Case, is_out_of_memory
from warploom.stress.checks.accuracy import compare
from warploom.stress.inputs import OPERANDS, Inputs
from warploom.stress.reading import AXES, Reading, Sizes
from warploom.stress.settings import DTYPES, Settings
from warploom.stress.subject import CallError, Subject
from warploom.stress.tensor_file import Named
from warploom.stress.text import printable
from warploom.stress.verdict import Verdict

_MOST_LOST = 0.01  # of a tensor's norm, in the cast. One rounding to bf16 loses at most 0.4%.
_LEAST_BYTES_TO_JUDGE = 24  # an element's result in float64: the implementation's, the exact and the naive


class Captured(NamedTuple):
    settings: Settings  # with the dtype that the file has
    cases: list[Case]
    reading: Reading


def load(settings: Settings, given: Collection[str]) -> Captured:
    """`given` names the settings that the user chose."""
    path = Path(str(settings.inputs))
    sets, unread = tensor_file.read(path)
    stored = {
        prefix: Inputs(*(_checked(group[name], settings) for name in OPERANDS))  # type: ignore[arg-type]
        for prefix, group in sets.items()
    }
    _check_room(path, [sum(x.numel() for x in each.operands) for each in stored.values()])
    dtypes = sorted({str(x.dtype).removeprefix("torch.") for each in stored.values() for x in each.operands})
    if "dtype" not in given and "float16" in dtypes:
        if "bfloat16" in dtypes:
            raise ValueError(f"inputs: {path} has both bfloat16 and float16 tensors: choose one with --dtype")
        settings = replace(settings, dtype="float16")

    cases: list[Case] = []
    sizes: dict[str, Sizes] = {}
    idle = []
    for prefix, raw in stored.items():
        labels = [sets[prefix][name].name for name in OPERANDS]
        _check_layout(raw, labels, settings.layout, "layout" in given)
        q, k, v, d_out = (_cast(label, x, settings) for label, x in zip(labels, raw.operands, strict=True))
        inputs = Inputs(q, k, v, d_out, settings.causal, settings.softmax_scale)
        name = f"captured/{printable(prefix.replace('/', '.')) or 'tensors'}"
        name += f" ({len(cases) + 1})" * (name in sizes)
        cases.append(Case(name, partial(_judge, inputs)))
        sizes[name] = Sizes.of(inputs)
        idle += [] if d_out.any() else [name]
    if len(idle) == len(cases):
        raise ValueError(f"inputs: every d_out in {path} is all zeros, so no gradient would be tested")
    return Captured(settings, cases, Reading(sizes, dtypes, unread, idle))


def _judge(inputs: Inputs, subject: Subject) -> Verdict:
    try:
        # Real rows resemble each other, so some of their rounding leans one way in any kernel.
        return compare(partial(_placed, inputs), subject, judge_bias=False)
    except (CallError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error.__cause__ if isinstance(error, CallError) else error):
            raise Inapplicable("it ran out of memory: save a smaller batch, or fewer heads") from None
        raise


def _placed(inputs: Inputs, subject: Subject) -> Inputs:
    return inputs.map(Tensor.clone).to(subject.settings.torch_device)


def _checked(entry: Named, settings: Settings) -> Tensor:
    label, x, _ = entry
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"inputs: {label} must be a floating-point tensor, not {found}")
    if x.is_meta:
        raise ValueError(f"inputs: {label} is a meta tensor, which has no values")
    if x.layout != torch.strided or x.is_nested:
        raise ValueError(f"inputs: {label} must be a dense tensor, not a sparse or nested one")
    if x.ndim != 4 or not x.numel():
        raise ValueError(
            f"inputs: {label} must be {AXES[settings.layout]} and not empty, not {tuple(x.shape)}"
        )
    return x.detach()


def _check_room(path: Path, elements: list[int]) -> None:
    """Before any copy is made. An expanded view is far larger than its file."""
    tensor_file.check_size(path, 2 * sum(elements))
    needed = _LEAST_BYTES_TO_JUDGE * max(elements)
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(
            f"inputs: judging the largest set in {path} takes over {needed / 2**30:.0f} GiB of memory, "
            f"and there are {memory / 2**30:.0f}: save a smaller batch, or fewer heads"
        )


def _cast(label: str, stored: Tensor, settings: Settings) -> Tensor:
    x = stored.to(DTYPES[settings.dtype])
    if not x.isfinite().all():
        raise ValueError(f"inputs: {label} has values that are not finite in {settings.dtype}")
    if x.dtype != stored.dtype and (largest := (exact := stored.double()).abs().max()):
        lost = float(((x - exact) / largest).norm() / (exact / largest).norm())
        if lost > _MOST_LOST:
            raise ValueError(
                f"inputs: {label} is too small for {settings.dtype}, where underflow changes it by "
                f"{lost:.0%} (its largest value is {largest:.1e}): scale it up, as a loss scale does"
            )
    return (x.transpose(1, 2) if settings.layout == "bhld" else x).contiguous()


def _check_layout(stored: Inputs, labels: list[str], layout: str, chosen: bool) -> None:
    other = next(each for each in AXES if each != layout)
    misfit, other_misfit = (_misfit(stored, labels, each) for each in (layout, other))
    if misfit:
        hint = "" if other_misfit else f"; the shapes fit --layout {other}"
        raise ValueError(f"inputs: {misfit}, with layout {AXES[layout]}{hint}")
    # SDPA and transformers put the heads first, and a real call has more tokens than heads.
    tokens, heads = max(stored.q.shape[1], stored.k.shape[1]), stored.q.shape[2]
    if not chosen and not other_misfit and heads > 1 and heads >= tokens:
        raise ValueError(
            f"inputs: the layout of {labels[0]} {tuple(stored.q.shape)} is ambiguous, since the default "
            f"reads it as {stored.q.shape[1]} tokens of {heads} heads: "
            f"give --layout {other} for {AXES[other]}, or --layout {layout} for {AXES[layout]}"
        )


def _misfit(stored: Inputs, labels: list[str], layout: str) -> str | None:
    q, k, v, d_out = ((x.transpose(1, 2) if layout == "bhld" else x).shape for x in stored.operands)
    rules = [
        ("k", "q", (k[0], k[3]) == (q[0], q[3]), "have the batch and dim of"),
        ("k", "q", q[2] % k[2] == 0, "have a number of heads that divides that of"),
        ("v", "k", v[:3] == k[:3], "have the batch, length and heads of"),
        ("d_out", "q", d_out[:3] == q[:3], "have the batch, length and heads of"),
        ("d_out", "v", d_out[3] == v[3], "have the dim of"),
    ]
    shown = {
        name: f"{label} {tuple(x.shape)}"
        for name, label, x in zip(OPERANDS, labels, stored.operands, strict=True)
    }
    broken = (f"{shown[name]} must {rule} {shown[other]}" for name, other, holds, rule in rules if not holds)
    return next(broken, None)
