"""The provider of torch's flash attention ops: its dropout, and how it stays active."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import _registry

from tests import oracle
from tests.dropin.inputs import GRADIENT_BUDGET, assert_within, leaves, normal
from tests.kernels.machine import Machine
from tests.masks.cases import SEED, dropout_factors
from tests.tracing import ints
from warploom import compat
from warploom.integrations import sdpa
from warploom.interface import notices

aten = torch.ops.aten


@pytest.fixture
def on_the_cpu():
    override = sdpa.Override("CPU")
    yield
    override.remove()


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("where", [None, pytest.param("sm90", marks=pytest.mark.wide)])
def test_both_passes_of_sdpa_drop_the_same_weights(where):
    q, k, v, d_out = normal(*[(2, 20, 2, 64)] * 4, dtype=torch.bfloat16 if where else torch.float32)
    operands = leaves(q, k, v)
    torch.manual_seed(SEED)
    with Machine(where).running() if where else nullcontext():
        out = aten._scaled_dot_product_flash_attention(*(x.transpose(1, 2) for x in operands), 0.3, True)[0]
        torch.rand(5)  # the backward must not depend on the generator
        gradients = torch.autograd.grad(out, operands, d_out.transpose(1, 2))
    options = {"causal": True, "factors": dropout_factors(0.3, 2)}
    expected = oracle.attention(q, k, v, **options)[0], *oracle.gradients(q, k, v, d_out, **options)
    assert_within(GRADIENT_BUDGET if where else 1e-5, [out.transpose(1, 2), *gradients], expected)


@pytest.mark.usefixtures("on_the_cpu")
def test_the_packed_op_takes_dropout_and_shows_its_mask():
    (q, k, v, d_out), cu = normal(*[(30, 2, 8)] * 4, dtype=torch.float32), ints(0, 11, 30)
    operands = leaves(q, k, v)
    torch.manual_seed(SEED)
    out, *_, weights = aten._flash_attention_forward(*operands, cu, cu, 19, 19, 0.3, False, True)
    options = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "factors": dropout_factors(0.3, 2)}
    expected = oracle.attention(q, k, v, **options)[0], *oracle.gradients(q, k, v, d_out, **options)
    assert_within(1e-5, [out, *torch.autograd.grad(out, operands, d_out)], expected)
    assert torch.equal(weights[1, :, :19, :19] > 0, options["factors"](1, 19, 19) > 0)


@pytest.fixture
def theirs(monkeypatch):
    """Stands for torch's own providers, which need packages that are not installed."""
    register = mock.Mock()
    known = _registry._FLASH_ATTENTION_IMPLS | dict.fromkeys(["FA3", "FA4", "other"], register)
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_IMPLS", known)
    monkeypatch.setattr(notices, "_warned", set())
    yield register
    attention.restore_flash_attention_impl()


def is_active():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CUDA") and (
        isinstance((_registry._FLASH_ATTENTION_ACTIVE or (None, None))[1], sdpa.Override)
    )


@pytest.mark.parametrize("name", ["FA3", "FA4"])
def test_it_survives_the_layers_of_torchtitan(theirs, name):
    attention.activate_flash_attention_impl("warploom")
    with pytest.warns(RuntimeWarning, match=f'stays active under the name "{name}"'):
        attention.activate_flash_attention_impl(name)
    assert attention.current_flash_attention_impl() == name  # so later layers leave it alone
    attention.activate_flash_attention_impl(name)
    assert is_active()
    assert not theirs.called

    attention.restore_flash_attention_impl()
    assert not is_active()
    attention.activate_flash_attention_impl(name)
    assert theirs.call_count == 1


def test_an_installed_peers_name_activates_it(theirs, own_imports):
    compat.install("fa4")
    attention.activate_flash_attention_impl("FA4")
    assert is_active()
    assert not theirs.called


def test_any_other_provider_replaces_it(theirs):
    attention.activate_flash_attention_impl("warploom")
    attention.activate_flash_attention_impl("other")
    assert not is_active()
    attention.activate_flash_attention_impl("FA3")
    assert theirs.call_count == 2
