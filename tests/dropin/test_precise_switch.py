"""`WARPLOOM_PRECISE=1`, for the callers that cannot pass `precise`."""

import warnings

import pytest
import torch

import warploom
from tests import oracle
from tests.dropin.inputs import leaves
from warploom.compat import fa2, fa3, fa4, fbgemm, flex, sdpa
from warploom.integrations import sdpa as provider
from warploom.integrations.transformers.backend import Backend, Call
from warploom.interface import notices
from warploom.stress.families import generate


def heads_first(attend):
    return lambda *x: attend(*(each.transpose(1, 2) for each in x)).transpose(1, 2)


class ThroughTheProvider(torch.autograd.Function):
    """Its two ops, as torch's own formula joins them on a GPU."""

    @staticmethod
    def forward(ctx, q, k, v):
        out, lse, *ctx.seeds, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, None, None, 8, 8, 0, False, False
        )
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, d_out):
        return torch.ops.aten._flash_attention_backward(
            d_out, *ctx.saved_tensors, None, None, 8, 8, 0, False, *ctx.seeds
        )


CALLERS = {
    "fa2": fa2.flash_attn_func,
    "fa3": lambda *x: fa3.flash_attn_func(*x, num_splits=2),
    "fa4": lambda *x: fa4.flash_attn_func(*x)[0],
    "fbgemm": fbgemm.cutlass_blackwell_fmha_func,
    "sdpa": heads_first(sdpa.scaled_dot_product_attention),
    "flex": heads_first(flex.flex_attention),
    "transformers": lambda *x: Backend().attend(None, Call(*x, {})),
    "provider": ThroughTheProvider.apply,
}


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("WARPLOOM_PRECISE", "1")
    monkeypatch.setattr(notices, "_warned", set())
    override = provider.Override("CPU")
    yield
    override.remove()


def error_of_dq(attend):
    q, k, v, d_out = generate("kv-offset-16", 70, heads=1).operands
    inputs = leaves(q, k, v)
    (dq,) = torch.autograd.grad(attend(*inputs), inputs[0], d_out)
    return oracle.relative_error(dq, oracle.gradients(q, k, v, d_out)[0])


@pytest.mark.parametrize("name", CALLERS)
def test_it_reaches_each_caller(name, monkeypatch):
    assert error_of_dq(CALLERS[name]) < 0.01
    monkeypatch.setenv("WARPLOOM_PRECISE", "0")
    assert error_of_dq(CALLERS[name]) > 0.1


@pytest.mark.wide
@pytest.mark.parametrize("name", CALLERS)
def test_it_reaches_the_kernels(emulator, name):
    with emulator.running():
        assert error_of_dq(CALLERS[name]) < 0.01
    assert all(spec.precise for spec in emulator.specs)


def test_a_native_call_keeps_its_own_argument():
    assert error_of_dq(warploom.flash_attn_func) > 0.1


def test_it_warns_once_where_it_cannot_apply():
    x = torch.ones(1, 4, 1, 16, dtype=torch.bfloat16)
    out, lse, *_ = fa2._flash_attn_forward(x, x, x, 0.0, 0.25, False, -1, -1, 0.0, None, False)
    buffers = [torch.empty_like(x) for _ in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fa3.flash_attn_func(*[x.to(torch.float8_e4m3fn)] * 3)
            fa2._flash_attn_backward(
                x, x, x, x, out, lse, *buffers, 0.0, 0.25, False, -1, -1, 0.0, None, False
            )
            fa2.flash_attn_with_kvcache(x, x, x)
    assert [str(each.message).split(" on ")[1][:8] for each in caught] == ["FP8 atte", "a peer's"]


def test_it_holds_under_vmap():
    assert error_of_dq(lambda *x: torch.vmap(fa2.flash_attn_func)(*(each[None] for each in x))[0]) < 0.01
