"""Gradients that repeat bit for bit."""

import pytest
import torch

from tests.kernels.cases import PACKED, PACKED_WINDOW, WINDOW, assert_same_bits
from warploom.emulator.queues import SCHEDULES


def contested(variant, arch):
    """Four key tiles add to the same block of dQ, for each of two query heads of one key head."""
    len_k = 3 * variant.tiles(arch)[1] + 9
    if variant.ragged:
        return variant.case([40], [len_k], window_size=(len_k, 0) if variant.mask == "window" else (-1, -1))
    return variant.case(40, len_k, window_size=(3, len_k))


@pytest.mark.parametrize("variant", [PACKED, WINDOW], ids=str)
def test_gradients_are_the_same_under_every_schedule(machine, variant):
    case = contested(variant, machine.arch)
    first = case.check(machine, sm_count=1)
    for seed, schedule in enumerate(SCHEDULES):
        assert_same_bits(case.run(machine, schedule=schedule, seed=seed, sm_count=2 + seed), first)


@pytest.mark.parametrize("variant", [PACKED, WINDOW, PACKED_WINDOW], ids=str)
def test_only_a_deterministic_backward_orders_all_its_sums(emulator, variant):
    """This sees what equal bits may miss: fp32 sums in another order mostly round to the same 16 bits."""
    contested(variant, emulator.arch).run(emulator, sm_count=4)
    unordered = sum(launch.unordered_reductions for launch in emulator.launches)
    assert (unordered == 0) == variant.deterministic


def test_torchs_global_switch(machine):
    case = contested(WINDOW, machine.arch)
    asked = case.run(machine)
    torch.use_deterministic_algorithms(True)
    try:
        switched = case._replace(deterministic=False).run(machine, schedule="late", sm_count=4)
    finally:
        torch.use_deterministic_algorithms(False)
    assert machine.specs[-1].deterministic
    assert_same_bits(switched, asked)


def test_a_left_window_waits_only_for_tiles_that_take_part(machine):
    length = 3 * max(WINDOW.tiles(machine.arch))
    WINDOW.case(length, length, heads=1, window_size=(9, 0)).check(machine, schedule="late", sm_count=3)


@pytest.mark.wide
def test_a_window_costs_time_linear_in_length(emulator):
    def cost(tiles):
        length = tiles * max(WINDOW.tiles(emulator.arch))
        WINDOW.case(length, length, heads=1).run(emulator, schedule="early", sm_count=1)
        return sum(launch.instructions for launch in emulator.launches)

    assert cost(12) < 2.2 * cost(6)
