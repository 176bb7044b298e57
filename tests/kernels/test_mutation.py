"""The sanitizer must notice a broken wait, arrival, fence, commit or byte count in our own kernels.

A mutant counts as caught only if the emulator raises. Wrong values do not count.
"""

import random
from collections import Counter
from unittest import mock

import pytest
from torch import bfloat16

import warploom
from tests.kernels.cases import PACKED, WIDEST, Variant
from tests.kernels.mutants import mutants_of, running, with_every_mutant
from warploom.emulator import EmulatorError, Unsupported
from warploom.emulator.ptx import without_drifting_lines
from warploom.interface import targets

REQUIRED_SHARE = 0.95
SAMPLE = 10  # for each pass
# Each is a schedule and a number of clusters. Most mutants fall to the first.
ATTEMPTS = [("late", 1), ("random", 2), ("early", 1)]
# Ragged kernels have all the synchronisation of dense ones, and more. The widest heads reuse buffers.
SUBJECTS = [(variant, kind) for variant in (PACKED, WIDEST) for kind in ("forward", "backward")]
# On Blackwell both of those backwards are for pairs. This one is for a lone CTA, in two sweeps.
LONE = Variant(bfloat16, 192, 192, "causal", bottom_right=True, ragged=True), "backward"

_RELEASE = "fence.release.sync_restrict::shared::cta.cluster"
_COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"
_TILE_END = "softmax_grad.Half.store_gradients"
# The mutants that change nothing, because another instruction does the same job.
SURVIVORS = {
    "sm90": {
        # Every product starts with a fence, wherever the compiler puts the writes of its registers. In this
        # PTX none lies between the fence for Q K' and the product with V, in either loop. And under a causal
        # mask, the masked loop never takes the second turn that would reuse the scores' registers.
        "delete wgmma.fence.sync.aligned in forward.Attention.step",
        # Likewise, in both loops: dP follows the fence for S, and dQ and dK follow the fence for dV.
        "delete wgmma.fence.sync.aligned in backward.KeyGradients.step",
        "delete wgmma.fence.sync.aligned in backward.KeyGradients.start_dq",
        # If dO has as many stages as Q, nothing waits for dV alone, and it joins the next group.
        "delete wgmma.commit_group.sync.aligned in backward.KeyGradients.step",
        # The store of dV joins the group of dK's.
        "delete cp.async.bulk.commit_group in backward.KeyGradients.epilogue",
        # The loader clears K's spare rows and then V's. The MMAs wait for both, so V's pair covers K too.
        "delete fence.proxy.async.shared::cta in loads.load_backward",
        "delete bar.warp.sync in loads.load_backward",
    },
    "sm100": {
        # As on Hopper: the last scrub of the tiles that are held covers the others. So does the last relay.
        "delete fence.proxy.async.shared::cta in loads.load_backward",
        "delete bar.warp.sync in loads.load_backward",
        f"delete {_RELEASE} in loads.load_backward",
        f"delete {_RELEASE} in loads.load_forward",
        # The mailbox is free when the first tile is sent.
        "skip mbarrier.try_wait.parity.acquire.cluster.shared.b64 in cluster._PairScheduler._send",
        # Before an MMA overwrites dK or dV, it also waits for the same warps to hand over the next scores.
        f"delete bar.warp.sync in {_TILE_END}",
        f"delete {_RELEASE} in {_TILE_END}",
        f"delete tcgen05.wait::ld.sync.aligned in {_TILE_END}",
        f"delete tcgen05.fence::before_thread_sync in {_TILE_END}",
        # Whoever waits for these commits knows by another way that the MMAs before them have finished.
        f"arrive at once in place of {_COMMIT} in forward.MmaWarp.run",
        f"arrive at once in place of {_COMMIT} in roles.Cta.issue_mmas",
        f"arrive at once in place of {_COMMIT} in roles.Cta._sweep",
        f"arrive at once in place of {_COMMIT} in single.MmaWarp.use_d_out",
    },
}


class Subject:
    """One pass of one variant, on a problem that reaches all of its synchronisation."""

    def __init__(self, arch, variant, kind):
        self.arch, self.kind = arch, kind
        binary = targets.compiled(variant.spec(kind, arch))
        ptx = without_drifting_lines(binary.ptx)
        self.mutants = mutants_of(ptx)
        self.binary = binary._replace(ptx=with_every_mutant(ptx, self.mutants))
        tile_q, tile_k, stages, _, self.ctas = variant.configs(arch)[kind == "backward"]
        # Whole and partial tiles, edges and an interior, and rings of buffers that wrap around.
        if kind == "forward":
            len_q, len_k = tile_q + 1, (stages + 1) * tile_k + 2
        else:  # a pair has a load that only a partial block before a whole one reaches
            len_q, len_k = tile_k + stages * tile_q + (arch == "sm100"), tile_k + 2
        if variant.bottom_right:
            len_k = max(len_k, len_q + 2)
        else:
            len_q = max(len_q, len_k)
        # Tiles without keys come last.
        self.case = variant.case([len_q, 3, 20, 20, 0, 0], [len_k, 5, 0, 0, 9, 9], heads=1)
        self.out, self.lse = warploom.flash_attn_forward(*self.case[:3], **self.case.options)

    def run(self, number, attempt):
        q, k, v, d_out, _, options, deterministic = self.case
        schedule, sm_count = ATTEMPTS[attempt]
        with (
            mock.patch.object(targets, "compiled", return_value=self.binary),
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
            for attempt in range(len(ATTEMPTS)):
                self.run(number, attempt)
        except Unsupported:  # the mutant is malformed, which proves nothing
            raise
        except EmulatorError:
            return True
        return False

    def survivors(self, numbers):
        for attempt in range(len(ATTEMPTS)):
            self.run(None, attempt)  # or else every mutant would look caught
        return Counter(self.mutants[number].kind for number in numbers if not self.catches(number))


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_a_sample_of_the_mutants(arch, kind):
    subject = Subject(arch, PACKED, kind)
    assert (
        set(subject.survivors(random.Random(0).sample(range(len(subject.mutants)), SAMPLE)))
        <= SURVIVORS[arch]
    )


@pytest.mark.wide
def test_every_mutant(arch):
    total, survivors = 0, Counter()
    for variant, kind in [*SUBJECTS, *[LONE] * (arch == "sm100")]:
        subject = Subject(arch, variant, kind)
        survivors += subject.survivors(range(len(subject.mutants)))
        total += len(subject.mutants)
    print(f"\n{arch}: {total - survivors.total()} of {total} mutants are caught")
    assert set(survivors) == SURVIVORS[arch]
    assert survivors.total() <= (1 - REQUIRED_SHARE) * total
