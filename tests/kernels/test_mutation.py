"""The sanitizer must notice a broken wait, arrival, fence, commit or byte count in our own kernels.

A mutant counts as caught only if the emulator raises. Wrong values do not count.
"""

import random
from typing import NamedTuple
from unittest import mock

import pytest
from torch import bfloat16

import warploom
from tests.kernels.cases import PACKED, WIDEST, Variant
from tests.kernels.mutants import mutants_of, running, with_every_mutant
from tests.kernels.survivors import survivors_of
from warploom.emulator import EmulatorError, Unsupported
from warploom.emulator.ptx import without_drifting_lines
from warploom.interface import launch, targets
from warploom.kernels.spec import Config

REQUIRED_SHARE = 0.95
SAMPLE = 10  # for each pass
# Each is a schedule, a number of clusters, and the backward's splits. Most mutants fall to the first.
ATTEMPTS = [
    ("late", 1, 1),
    ("random", 2, 1),
    ("early", 1, 1),
    ("late", 1, 2),
    ("early", 2, 1),  # a tile comes too early for its turn at dQ
    ("late", 8, 1),  # a CTA's last tile has keys
]


class Recipe(NamedTuple):
    variant: Variant
    kind: str
    config: Config | None = None  # of the backward
    only: str = ""  # the functions whose mutants count, if other kernels cover the rest


# Ragged kernels have all the synchronisation of dense ones, and more. The widest heads reuse buffers.
_SHARED = {
    f"{kind} {variant.dim}": Recipe(variant, kind)
    for variant in (PACKED, WIDEST)
    for kind in ("forward", "backward")
} | {"backward 128, any order": Recipe(PACKED._replace(deterministic=False), "backward", only="dq_reduce.")}
_WIDE = Variant(bfloat16, 192, 192, "causal", bottom_right=True, ragged=True)
RECIPES = {
    "sm90": _SHARED,
    "sm100": _SHARED
    | {
        "backward 192, one CTA": Recipe(_WIDE, "backward", Config(64, 128, 2)),
        "backward 192/128": Recipe(PACKED._replace(dim=192), "backward", only="latent_dkv."),
    },
}


class Subject:
    """One pass of one variant, on a problem that reaches all of its synchronisation."""

    def __init__(self, arch, name):
        variant, kind, config, only = RECIPES[arch][name]
        self.arch, self.kind, spec = arch, kind, variant.spec(kind, arch)
        spec = spec._replace(config=config or spec.config)
        binary = targets.compiled(spec)
        ptx = without_drifting_lines(binary.ptx)
        self.mutants = [each for each in mutants_of(ptx) if each.function.startswith(only)]
        self.binary = binary._replace(ptx=with_every_mutant(ptx, self.mutants))
        tile_q, tile_k, stages, _, self.ctas = spec.config
        # Whole and partial tiles, edges and an interior, and rings of buffers that wrap around.
        if kind == "forward":
            len_q, len_k = tile_q + 1, (stages + 1) * tile_k + 2
        else:  # a pair has a load that only a partial block before a whole one reaches
            len_q, len_k = tile_k + stages * tile_q + (arch == "sm100"), tile_k + 2
        if variant.bottom_right:
            len_k = max(len_k, len_q + 2)
        else:
            len_q = max(len_q, len_k)
        # In the backward, two key tiles end at the same block of queries. Tiles without keys come last.
        second = tile_k + 5 if variant.deterministic and kind == "backward" else 5
        self.case = variant.case(
            [len_q, 3, 20, 20, 0, 0], [len_k, second, 0, 0, 9, 9], heads=1, config=(None, config)
        )
        self.attempts = [n for n, each in enumerate(ATTEMPTS) if kind == "backward" or each[2] == 1]
        self.out, self.lse = warploom.flash_attn_forward(*self.case[:3], **self.case.options)

    def run(self, number, attempt):
        q, k, v, d_out, _, options, deterministic = self.case
        schedule, sm_count, splits = ATTEMPTS[attempt]
        with (
            mock.patch.object(targets, "compiled", return_value=self.binary),
            mock.patch.object(launch, "backward_splits", return_value=splits),
            running(number),
            warploom.emulate(
                self.arch,
                schedule=schedule,
                sm_count=sm_count * self.ctas,
                seed=attempt,
                deterministic=deterministic,
            ),
        ):
            if self.kind == "forward":
                warploom.flash_attn_forward(q, k, v, **options)
            else:
                warploom.flash_attn_backward(
                    d_out, q, k, v, self.out, self.lse, deterministic=deterministic, **options
                )

    def catches(self, number):
        try:
            for attempt in self.attempts:
                self.run(number, attempt)
        except Unsupported:  # the mutant is malformed, which proves nothing
            raise
        except EmulatorError:
            return True
        return False

    def survivors(self, numbers):
        for attempt in self.attempts:
            self.run(None, attempt)  # or else every mutant would look caught
        return {str(self.mutants[number]) for number in numbers if not self.catches(number)}


@pytest.mark.parametrize("name", ["forward 128", "backward 128"])
def test_a_sample_of_the_mutants(arch, name):
    subject = Subject(arch, name)
    numbers = random.Random(0).sample(range(len(subject.mutants)), SAMPLE)
    every, excused = list(map(str, subject.mutants)), survivors_of(arch, name)
    assert excused <= set(every)
    assert subject.survivors(numbers) == excused & {every[number] for number in numbers}


@pytest.mark.wide
@pytest.mark.parametrize(("arch", "name"), [(arch, name) for arch in RECIPES for name in RECIPES[arch]])
def test_every_mutant(arch, name):
    subject = Subject(arch, name)
    assert subject.survivors(range(len(subject.mutants))) == survivors_of(arch, name)


@pytest.mark.wide
def test_the_share_that_is_caught(arch):
    total = sum(len(Subject(arch, name).mutants) for name in RECIPES[arch])
    survivors = sum(len(survivors_of(arch, name)) for name in RECIPES[arch])
    print(f"\n{arch}: {total - survivors} of {total} mutants are caught")
    assert survivors <= (1 - REQUIRED_SHARE) * total
