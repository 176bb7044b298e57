"""Ring attention over gloo processes. The checks themselves are in the two files for a rank."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import torch

import warploom
from tests.dropin.inputs import finish, start_python
from warploom.interface.targets import ARCHITECTURES


def run_ring(folder, size, *arch, module="ring_rank"):
    arguments = "-m", f"tests.dropin.{module}", folder / "store"
    ranks = [start_python(*arguments, rank, size, *arch, GLOO_SOCKET_IFNAME="lo") for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        try:
            return [each.result().split()[-1] for each in as_completed(pool.submit(finish, r) for r in ranks)]
        finally:
            for rank in ranks:  # the others would wait for one that failed
                rank.kill()


@pytest.mark.wide
def test_two_ranks_with_the_emulated_kernels(tmp_path):
    assert run_ring(tmp_path, 2, ARCHITECTURES[0]) == ["agreed"] * 2


@pytest.mark.wide
def test_four_ranks_with_the_emulated_kernels(tmp_path, arch):
    assert run_ring(tmp_path, 4, arch) == ["agreed"] * 4


@pytest.mark.wide
def test_ring_flash_attn_runs_unedited(tmp_path, arch):
    assert run_ring(tmp_path, 2, arch, module="ring_flash_attn_rank") == ["agreed"] * 2


def test_a_missing_process_group_is_explained():
    x = torch.zeros(1, 4, 1, 8)
    with pytest.raises(RuntimeError, match="init_process_group"):
        warploom.ring_attention(x, x, x)
