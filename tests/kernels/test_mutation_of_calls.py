"""As test_mutation.py, for the code that only decoding, pages, masks, large heads and `precise` reach."""

import itertools
from unittest import mock

import pytest
import torch

import warploom
from tests.kernels.mutants import mutants_of, running, with_every_mutant
from tests.kernels.survivors import survivors_of
from warploom.emulator import EmulatorError, Unsupported
from warploom.emulator.ptx import without_drifting_lines
from warploom.harness.workload import Workload
from warploom.interface import targets

ATTEMPTS = [
    ("late", 2, 0),
    ("random", 3, 1),
    ("early", 1, 2),
    ("random", 1, 3),
    ("random", 2, 4),
]  # and SMs, seed
_CAUSAL, _NARROW = {"causal": True}, (64, 64)
# Sequences with no keys let the loaders run ahead.
_STEPS = ((1, 0),) * 6 + ((1, 900), (3, 70), (0, 9), (3, 5), (1, 20), (3, 130))
_PREFILL = Workload(((40, 1100), (70, 70), (30, 30)), (4, 1), _NARROW, _CAUSAL, packed=True, page_size=1)
_MASKED = Workload(((260, 260),) * 2, (1, 1), _NARROW, _CAUSAL, stated_as="matrix", bias=torch.bfloat16)
_RANGES = Workload(
    ((600, 600), (9, 9), (130, 130)), (4, 1), _NARROW, _CAUSAL, packed=True, stated_as="ranges"
)

# A call, its pass, which of its kernels, and the functions whose mutants count.
RECIPES = {
    "decode": (
        Workload(_STEPS, (4, 1), options=_CAUSAL, packed=True, page_size=16, appends=True),
        "forward",
        -1,
        "",
    ),
    "append": (
        Workload(((1, 70),) * 3, (4, 1), options=_CAUSAL, page_size=16, appends=True),
        "forward",
        0,
        "",
    ),
    "gathered": (
        _PREFILL,
        "forward",
        -1,
        ("pages.", "gather.", "loads.", "splits.", "combine.", "schedule."),
    ),
    "ranges": (
        _RANGES._replace(deterministic=True),
        "backward",
        -1,
        ("walk.", "schedule.", "prepare.", "finish."),
    ),
    "mask and bias": (_MASKED, "backward", -1, ("cells.", "bias_gradient.", "gather.")),
}
_LARGE = "roles.", "rings.", "feeds.", "gather.", "fold.", "forward."
_JUMPS = {"softmax_scale": 1.0}  # so that maxima outgrow their slack, and sums are rescaled
_LATENT = Workload(
    ((2, 300), (1, 0)), (16, 1), (64, 512), _CAUSAL | _JUMPS, page_size=16, fp8_cache=True, latent=True
)
# Those above are the same on both architectures, and these are not.
ON_EACH = {
    "dim 512": (
        Workload(((40, 270), (3, 9), (3, 0), (3, 0)), (4, 1), (512, 512), _CAUSAL | _JUMPS, packed=True),
        "forward",
        -1,
        _LARGE,
    ),
    "dim 512, backward": (
        Workload(((140, 140), (0, 9)), (1, 1), (512, 512), packed=True),
        "backward",
        -1,
        ("backward.",),
    ),
    "top-k of a latent": (_LATENT._replace(listed=200), "forward", -1, _LARGE),
    "precise": (
        Workload(((400, 400),), (1, 1), options={**_CAUSAL, "precise": True}),
        "backward",
        -1,
        ("row_sums.", "prepare."),
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("arch", "name"), [*itertools.product(["sm90"], RECIPES), *itertools.product(["sm90", "sm100"], ON_EACH)]
)
def test_every_mutant(arch, name):
    workload, kind, which, only = (RECIPES | ON_EACH)[name]
    spec, compiled = workload.kernels(kind, arch)[which], targets.compiled
    workloads = [workload, *[workload._replace(appends=False)] * spec.decode]  # an append leaves none keyless
    calls, binary = [each.operands("cpu").ours(kind) for each in workloads], compiled(spec)
    if spec.precise:  # its backward follows the route of its own forward
        calls = [lambda: workload.operands("cpu").ours(kind)()]
    ptx = without_drifting_lines(binary.ptx)
    mutants = [each for each in mutants_of(ptx) if each.function.startswith(only)]
    assert mutants
    binary = binary._replace(ptx=with_every_mutant(ptx, mutants))

    def is_caught(number):
        try:
            for (schedule, sm_count, seed), call in itertools.product(ATTEMPTS, calls):
                with (
                    running(number),
                    warploom.emulate(arch, schedule=schedule, sm_count=sm_count, seed=seed),
                ):
                    call()
        except Unsupported:  # the mutant is malformed, which proves nothing
            raise
        except EmulatorError:
            return True
        return False

    with mock.patch.object(targets, "compiled", lambda each: binary if each == spec else compiled(each)):
        assert not is_caught(None)
        survivors = {str(each) for number, each in enumerate(mutants) if not is_caught(number)}
    print(
        f"\n{name}: {len(mutants) - len(survivors)} of {len(mutants)} mutants are caught",
        *sorted(survivors),
        sep="\n",
    )
    assert survivors == survivors_of(arch, name)
