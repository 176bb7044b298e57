"""Which GPU and stream a launch goes to, and what happens on a GPU that has no kernels."""

import warnings

import mock_launches
import mock_torch
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import warploom
from tests import oracle
from tests.dropin.test_devices import DENSE, PACKED, both_passes, judge
from tests.kernels.machine import Machine
from warploom.interface import notices

AMPERE = Machine("sm80", "cuda:4")
BOTH = ["_flash_attention_forward", "_flash_attention_backward"]


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())
    mock_launches.log.clear()
    mock_torch.fused_calls.clear()


def test_both_passes_launch_on_the_tensors_gpu_and_its_current_stream(machine):
    second = Machine(machine.arch, f"cuda:{machine.device.index + 1}")
    case, stream = PACKED.case([20, 50], [30, 70]), torch.cuda.Stream(second.device)
    there = case.to(second)
    with torch.cuda.stream(stream), torch.cuda.device(machine.device):
        results = both_passes(there)
        assert torch.cuda.current_device() == machine.device.index
    judge(case, results)
    assert {(each.device, each.stream) for each in mock_launches.log} == {
        (second.device.index, stream.cuda_stream)
    }


@pytest.mark.parametrize("lengths", [(30, 50), ([20, 50], [30, 70])], ids=["dense", "packed"])
@pytest.mark.parametrize("window", [(None, 0), (9, 3)])
def test_a_gpu_without_kernels_warns_once_and_uses_torchs(lengths, window):
    case = PACKED._replace(mask="full").case(*lengths, d_lse=False, window_size=window)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            case.judge(case.to(AMPERE).attend(), case.expected())
    assert [
        "cuda:4, which is not a GPU that warploom has kernels" in str(each.message) for each in caught
    ] == [True]
    assert (mock_torch.fused_calls, mock_launches.log) == (BOTH * 2, [])


@pytest.mark.filterwarnings("ignore:warploom takes")
def test_dropout_goes_to_torch_and_leaves_no_gradient_unwritten():
    q, k, v = (x.requires_grad_() for x in PACKED.case([40], [40]).to(AMPERE)[:3])
    offsets = torch.tensor([0, 10, 33], dtype=torch.int32, device=q.device)
    out = warploom.flash_attn_varlen_func(q, k, v, offsets, offsets, dropout_p=0.5)
    for x in out, *torch.autograd.grad(out.sum(), (q, k, v)):
        assert x[:33].isfinite().all()
        assert not x[33:].any()
    assert mock_torch.fused_calls == BOTH


@pytest.mark.parametrize(("device", "dropout"), [("cuda:0", 0.0), ("cuda:0", 0.5), ("cuda:4", 0.0)])
def test_the_provider_takes_only_what_the_kernels_can_do(device, dropout):
    case = DENSE.case(40, 40, key_heads=2, d_lse=False)
    leaves = [x.to(device).transpose(1, 2).requires_grad_() for x in case[:3]]
    torch.nn.attention.activate_flash_attention_impl("warploom")
    try:
        with (
            sdpa_kernel(SDPBackend.FLASH_ATTENTION),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            out = scaled_dot_product_attention(*leaves, is_causal=True, dropout_p=dropout)
            dq, _, _ = torch.autograd.grad(out, leaves, case.d_out.to(device).transpose(1, 2))
    finally:
        torch.nn.attention.restore_flash_attention_impl()
    is_ours = device == "cuda:0"
    assert (bool(mock_launches.log), mock_torch.fused_calls) == (is_ours, [] if is_ours else BOTH)
    assert sum("torch's own flash attention" in str(each.message) for each in caught) == (not is_ours)
    assert (oracle.relative_error(dq.transpose(1, 2), case.expected().dq) < 0.006) == (not dropout)
