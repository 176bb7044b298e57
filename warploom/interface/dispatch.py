"""Routes a problem to a kernel, or says why it takes the reference path. Every kind of call comes here."""

from dataclasses import dataclass
from functools import cache

import torch

from warploom.core.problem import Problem
from warploom.core.signature import Signature, signature_of
from warploom.interface.notices import fall_back, no_kernels, warn_once
from warploom.interface.specs import PAGE_STEP, default_kernel, obstacle
from warploom.interface.targets import Target, target_of
from warploom.kernels import tuning
from warploom.kernels.spec import DECODE_REVISION, MOST_USUAL_DIM, REVISION, KernelSpec, Pass
from warploom.store import bundle, errata, tables

_REBUILD = "build it again with `warploom precompile --bundle`, in a new folder"


@dataclass(slots=True)
class Route:
    target: Target
    spec: KernelSpec
    signature: Signature | None = None  # so that the backward need not make it again
    pads: bool = False
    beside: KernelSpec | None = None  # the decode kernel, for the short sequences of a mixed batch

    def backward(self, problem: Problem, deterministic: bool) -> "Route":
        spec = spec_for("backward", problem, self.target.arch, deterministic, self.signature)
        return Route(self.target, spec, self.signature, self.pads)


def route(
    problem: Problem, kind: Pass = "forward", deterministic: bool = False, signature: Signature | None = None
) -> Route | None:
    """None is the reference path. That gets a warning, unless nothing better could have been hoped for."""
    target = target_of(problem.q)
    if (target is None and not problem.q.is_cuda) or is_empty(problem):
        return None
    if target is None:
        fall_back(
            no_kernels(problem.q), None, "torch's fused kernels where it can, and else its reference path"
        )
        return None
    signature = signature or signature_of(problem, tables.bucketing())
    if isinstance(chosen := choose(problem, kind, target.arch, deterministic, signature), str):
        fall_back(chosen, target)
        return None
    return Route(
        target, chosen, signature, signature.pads, signature.for_serving and beside(signature, chosen)
    )


def beside(signature: Signature, spec: KernelSpec) -> KernelSpec | None:
    """The kernel that takes the sequences which this one leaves."""
    return _beside(signature, spec.arch, bundle.active()) if spec.serving and not spec.decode else None


@cache
def _beside(signature: Signature, arch: str, active: bundle.Bundle | None) -> KernelSpec | None:
    if signature.decodes != "some" or (active and not _serves(active, signature, arch)):
        return None
    spec = default_kernel(signature.decoding("all"), "forward", arch)
    return (active and active.find(spec)) or spec


def _serves(active: bundle.Bundle, signature: Signature, arch: str) -> bool:
    """Whether the bundle has all of a forward's kernels."""
    own = active.find(default_kernel(signature, "forward", arch))
    if own is None or signature.decodes != "some":
        return own is not None
    return own.revision >= DECODE_REVISION and _serves(active, signature.decoding("all"), arch)


def is_empty(problem: Problem) -> bool:
    """There is no score to compute, and a tensor map cannot describe an empty tensor."""
    table = problem.page_table
    return not (
        problem.batch and problem.q.numel() and problem.k.numel() and (table is None or table.numel())
    )


def choose(
    problem: Problem, kind: Pass, arch: str, deterministic: bool = False, signature: Signature | None = None
) -> KernelSpec | str:
    """A pass's kernel, or the reason why it has none."""
    ordered = kind == "backward" and (deterministic or torch.are_deterministic_algorithms_enabled())
    active = bundle.active()
    chosen = kernel_for(signature or signature_of(problem, tables.bucketing()), kind, arch, ordered, active)
    if active and not isinstance(chosen, str) and (chosen.revision < REVISION or chosen.precise):
        _check_age(active, chosen, problem)
    return chosen


def spec_for(
    kind: Pass, problem: Problem, arch: str, deterministic: bool = False, signature: Signature | None = None
) -> KernelSpec:
    """For a problem that is known to have a kernel, even if a bundle lacks it."""
    if isinstance(chosen := choose(problem, kind, arch, deterministic, signature), str):
        chosen = kernel_for(signature or signature_of(problem), kind, arch, deterministic, None)
    if isinstance(chosen, str):
        raise NotImplementedError(f"no {arch} kernel takes this call: {chosen}")
    return chosen


@cache
def kernel_for(
    signature: Signature, kind: Pass, arch: str, deterministic: bool, active: bundle.Bundle | None
) -> KernelSpec | str:
    """The tiles are the call's own if it has some, or else those that a bundle was built with."""
    if reason := obstacle(signature):
        return reason
    if active and signature.decodes != "none" and not _serves(active, signature, arch):
        signature = signature.older() if _serves(active, signature.older(), arch) else signature
    spec = default_kernel(signature, kind, arch, deterministic)
    if config := getattr(signature.configs, kind):
        if config not in tuning.legal_configs(spec):
            raise ValueError(f"config is {config}, which {spec.name} cannot have: see `warploom tune --list`")
        spec = spec._replace(config=config)
    if not active:
        return spec
    tuned = active.find(spec, spec.config) if signature.bucket and not config else None
    found = tuned or active.find(spec, config)
    if spec.tied and not found:  # the kernel for two tensors takes one as well
        untied = signature._replace(extras=tuple(each for each in signature.extras if each != "tied"))
        return kernel_for(untied, kind, arch, deterministic, active)
    if max(signature.dims) > MOST_USUAL_DIM and not found:
        return f"the head dims are {signature.dims}, and the bundle was not built for that: {_REBUILD}"
    if spec.dropout and not found:
        return f"dropout_p is not 0, and the bundle was not built for that: {_REBUILD}"
    if signature.pads and (not found or any(each.revision == 0 for each in active.entries)):
        return (
            f"the head dims {signature.dims} need padding, and the bundle was not built for that: {_REBUILD}"
        )
    if (
        spec.serving
        and (not found or found.revision < DECODE_REVISION)
        and (serving := signature.for_serving)
    ):
        if serving.page_size and serving.page_size % PAGE_STEP:
            return (
                f"k has pages of {serving.page_size} rows, and the bundle was not built for that: {_REBUILD}"
            )
        if found and serving.has_leftpad:
            return f"cache_leftpad is given, and the bundle was not built for that: {_REBUILD}"
    return found or spec


def _check_age(active: bundle.Bundle, spec: KernelSpec, problem: Problem) -> None:
    for fault in errata.faults(spec, problem):
        warn_once(
            f"the bundle {active.folder} is from an earlier release. Its {spec.name} {fault}: {_REBUILD}",
            fault,
        )
    if errata.shares_state(spec, problem) and (spec_for("forward", problem, spec.arch).revision > 0) != (
        spec.revision > 0
    ):
        raise RuntimeError(
            f"the bundle {active.folder} has {spec.name} and its forward from two releases: {_REBUILD}"
        )
