"""Cases that need no reference: what must not change a result, and what must sum to zero."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warploom.harness.child import Child, Failure
from warploom.stress.case import Case, describe
from warploom.stress.checks.accuracy import Build
from warploom.stress.inputs import OPERANDS, Inputs, Results, Rows
from warploom.stress.scoring import differences, judge, percent, reordering
from warploom.stress.subject import CallError, Subject
from warploom.stress.verdict import Finding, Verdict

_NEIGHBOURS: dict[str, Build] = {
    "dense": lambda s: s.dense("normal", 65, batch=2, causal=True),
    "packed": lambda s: s.packed([5, 65], causal=True),
}
# A maximum drops NaN, so a leak into one shows only with large values.
_FILLERS = {**{f"nan-{name}": (name, math.nan) for name in OPERANDS}, "large-k": ("k", 1000.0)}


def _neighbours(build: Build, operand: str, filler: float, subject: Subject) -> Verdict:
    inputs = build(subject)
    clean, (first, second) = subject.attend(inputs), (rows for rows, _ in inputs.sequences())
    findings = []
    for spoilt, kept, which in (first, second, "previous"), (second, first, "next"):
        changed = inputs.map(Tensor.clone)
        getattr(changed, operand)[spoilt] = filler
        results, cause = subject.attend(changed), f"{filler:g} in the {which} sequence's {operand}"
        findings += differences(_rows(clean, kept), _rows(results, kept), reordering(inputs), cause)
    return Verdict(findings)


def _rows(results: Results, rows: Rows) -> Results:
    return {name: x[rows] for name, x in results.items()}


def _narrowed(x: Tensor) -> Tensor:
    return torch.cat([x, torch.full_like(x[..., :1], math.nan)], dim=-1)[..., :-1]


def _shifted(x: Tensor) -> Tensor:
    return torch.cat([x.new_full((1,), math.nan), x.flatten()])[1:].view(x.shape)


def _from_one_projection(x: Inputs) -> Inputs:
    q, k, v = torch.split(torch.cat([x.q, x.k, x.v], dim=2), [each.shape[2] for each in (x.q, x.k, x.v)], 2)
    return x._replace(q=q, k=k, v=v)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


_LAYOUTS: dict[str, Callable[[Inputs], Inputs]] = {
    "transposed": lambda x: x.map(_transposed),
    "transposed-v": lambda x: x._replace(v=_transposed(x.v)),
    "narrowed": lambda x: x.map(_narrowed),
    "shifted": lambda x: x.map(_shifted),
    "one-projection": _from_one_projection,
    "expanded-k": lambda x: x._replace(k=x.k[:, :, :1].expand_as(x.k)),
    "expanded-d_out": lambda x: x._replace(d_out=x.d_out.new_ones(()).expand_as(x.d_out)),
}


def _layout(name: str, subject: Subject) -> Verdict:
    strided = _LAYOUTS[name](subject.dense("normal", 65, causal=True))
    compact = strided.map(lambda x: x.clone(memory_format=torch.contiguous_format))
    # Another layout may take another kernel, which rounds differently.
    budget = subject.settings.budget
    return Verdict(
        differences(subject.attend(compact), subject.attend(strided), budget, f"the layout {name}")
    )


# Each differs from the others in something that a kernel's cache may leave out of its key.
_CALLS: dict[str, Build] = {
    "one tile": lambda s: s.dense("normal", 64, causal=True),
    "an expanded d_out": lambda s: _LAYOUTS["expanded-d_out"](s.dense("normal", 64, causal=True)),
    "another scale": lambda s: s.dense("normal", 64, causal=True)._replace(softmax_scale=0.05),
    "no mask": lambda s: s.dense("normal", 64),
    "several tiles": lambda s: s.dense("normal", 257, causal=True),
}


def _call_order(subject: Subject) -> Verdict:
    """The same calls in two fresh processes, in opposite orders."""
    runs = []
    for order in list(_CALLS), list(reversed(_CALLS)):
        with Child(subject.settings.timeout) as child:
            runs.append({name: child.call(partial(_one_call, name, subject)) for name in order})
    findings = []
    for name, build in _CALLS.items():
        cause = f"the order of calls, on the call with {name}"
        inputs = build(subject)
        findings += differences(runs[0][name], runs[1][name], reordering(inputs), cause)
        # A call in the middle can take a wrong kernel in both orders.
        for kind, message in judge(inputs, runs[0][name], subject.settings.budget).findings:
            findings.append(Finding(kind, f"{message}, on the call with {name}"))
    return Verdict(findings)


def _one_call(name: str, subject: Subject) -> Results:
    try:
        return subject.attend(_CALLS[name](subject))
    except CallError as error:
        raise Failure(*describe(error)) from error


def _key_sum(family: str, subject: Subject) -> Verdict:
    """Adding one vector to every key changes no weight, so dK sums to zero over the keys."""
    dk = subject.attend(subject.dense(family, 129, causal=True))["dk"]
    remainder, norm = float(dk.sum(1).norm()), float(dk.norm())
    if remainder <= subject.settings.budget * norm:
        return Verdict()
    return Verdict([Finding("key-sum", f"dk sums over the keys to {percent(remainder / norm)} of its norm")])


CASES = [
    *(
        Case(f"invariants/neighbours/{name}/{variant}", partial(_neighbours, build, *filler))
        for name, build in _NEIGHBOURS.items()
        for variant, filler in _FILLERS.items()
    ),
    *(Case(f"invariants/layout/{name}", partial(_layout, name), may_refuse=True) for name in _LAYOUTS),
    Case("invariants/call-order", _call_order, process="starts its own"),
    *(
        Case(f"invariants/key-sum/{name}", partial(_key_sum, name))
        for name in ("normal", "v-offset-16", "ties")
    ),
]
