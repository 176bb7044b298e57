"""The derivatives that attention lacks are refused, and torch's transforms give the others."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.flop_counter import FlopCounterMode

import warploom
from tests import oracle
from tests.dropin.inputs import GRADIENT_BUDGET, assert_within, leaves, normal
from tests.serving.caches import FP8, Step
from tests.tracing import Trace, assert_identical, capture, ints

Q, K, V, D_OUT = normal(*[(1, 6, 2, 64)] * 4, dtype=torch.bfloat16)
causal = partial(warploom.flash_attn_func, causal=True)


def loss(q, k=K, v=V, attend=causal):
    return (attend(q, k, v) * D_OUT).sum()


WAYS = {
    "eager": lambda: causal,
    "precise": lambda: partial(causal, precise=True),
    "compiled": lambda: capture(lambda *operands: causal(*operands), None, "eager"),
    "exported": lambda: capture(lambda *operands: causal(*operands), (Q, K, V), "non-strict"),
}


@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_a_second_derivative_is_refused_and_a_first_with_a_graph_is_not(place, way):
    operands = leaves(Q, K, V)
    gradients = torch.autograd.grad(loss(*operands, WAYS[way]()), operands, create_graph=True)
    assert_within(GRADIENT_BUDGET, gradients, oracle.gradients(Q, K, V, D_OUT, causal=True))
    for gradient, operand in zip(gradients, reversed(operands), strict=True):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(gradient.sum() + operand.sum(), operand, retain_graph=True)


@pytest.mark.parametrize("way", ["eager", "precise"])
@pytest.mark.parametrize(
    "twice",
    [
        lambda f: torch.autograd.functional.vhp(f, Q, Q),
        lambda f: torch.autograd.functional.jvp(f, Q, Q),
        lambda f: grad(lambda q: grad(f)(q).sum())(Q),
    ],
    ids=["vhp", "jvp by two backwards", "grad of grad"],
)
def test_torchs_second_order_functions_are_refused(twice, way):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        twice(partial(loss, attend=WAYS[way]()))


def test_a_compiled_backward_is_not_differentiated_either():
    (q,) = leaves(Q)
    (dq,) = torch.autograd.grad(capture(loss, None, "aot_eager")(q), q, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        dq.sum().backward()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("index", range(3))
def test_a_dual_operand_is_refused(way, index):
    attend, operands = WAYS[way](), [Q, K, V]
    with forward_ad.dual_level():
        assert_identical(attend(*operands), WAYS[way]()(*operands))  # none has a tangent
        operands[index] = forward_ad.make_dual(operands[index], D_OUT)
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            attend(*operands)


@pytest.mark.parametrize(
    "derive",
    [
        lambda: jvp(loss, (Q,), (K,)),
        lambda: jacfwd(lambda sink: causal(Q, K, V, learnable_sink=sink))(torch.zeros(2)),
        lambda: jacfwd(lambda slopes: causal(Q, K, V, alibi_slopes=slopes))(torch.ones(2)),
        lambda: hessian(loss)(Q),
        lambda: jvp(vmap(loss), (Q[None],), (K[None],)),
        lambda: jvp(lambda q: warploom.flash_attn_forward(q, K, V), (Q,), (K,)),
        lambda: jvp(lambda q: warploom.flash_attn_with_kvcache(q, K, V), (Q,), (K,)),
        lambda: jvp(lambda scale: causal(Q, K, V, softmax_scale=scale), *[(torch.ones(()),)] * 2),
        lambda: jvp(lambda x: warploom.quantize_fp8(x)[1], (Q,), (K,)),
        lambda: jvp(lambda x: warploom.quantized_linear(x, K[0, 0].char(), torch.ones(2)), (Q,), (K,)),
        lambda: capture(lambda q: jvp(loss, (q,), (K,)), None, "aot_eager")(Q),
    ],
)
def test_forward_mode_is_refused_by_every_call(derive):
    with pytest.raises((RuntimeError, ValueError), match="no forward-mode derivative"):
        derive()


def test_a_dual_gradient_is_refused(place):
    (q,) = leaves(Q)
    out = causal(q, K, V)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.autograd.grad(out, q, forward_ad.make_dual(D_OUT, K))


def test_a_gradient_that_vmap_hides_is_not_dropped():
    def total(slopes):
        return vmap(lambda each: causal(Q, K, V, alibi_slopes=each))(slopes).sum()

    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        grad(total)(torch.ones(3, 2))


@pytest.mark.parametrize("way", ["eager", "exported"])
def test_func_grad(place, way):
    gradients = grad(partial(loss, attend=WAYS[way]()), (0, 1, 2))(Q, K, V)
    assert_within(GRADIENT_BUDGET, gradients, oracle.gradients(Q, K, V, D_OUT, causal=True))


def test_per_sample_gradients_compile(place):
    queries, per_sample = torch.stack([Q, V]), vmap(grad(loss))
    expected = torch.stack([oracle.gradients(q, K, V, D_OUT, causal=True)[0] for q in queries])
    assert_within(GRADIENT_BUDGET, [capture(per_sample, None, "aot_eager")(queries)], [expected])


def test_vmap_makes_one_call(place):
    queries, keys = torch.stack([Q, V, K], 2), torch.stack([K, Q, V])
    with Trace() as trace:
        outs = vmap(causal, (2, 0, None))(queries, keys, V)
    assert trace.ops.count("attention") == 1
    assert_identical(outs, torch.stack([causal(queries[:, :, i], keys[i], V) for i in range(3)]))


@pytest.mark.parametrize(
    "name", ["learnable_sink", "alibi_slopes", "seqused_k", "cu_seqlens_q", "softmax_scale"]
)
def test_vmap_of_grad_over_an_option(name):
    q, k, v, sinks, slopes = normal((7, 4, 8), (2, 5, 2, 8), (2, 5, 2, 4), (3, 4), (3, 2, 4))
    values = {
        "learnable_sink": sinks,
        "alibi_slopes": slopes,
        "seqused_k": ints(5, 2, 0, 3, 4, 4).view(3, 2),
        "cu_seqlens_q": ints(0, 3, 7, 0, 0, 5, 1, 6, 7).view(3, 3),
        "softmax_scale": sinks[:, 0],
    }

    def gradients(value, attend):
        options = {key: each[0] for key, each in values.items()} | {name: value, "cu_seqlens_k": None}

        def total(q, k, v, sink):
            out, lse = attend(q, k, v, **options | {"learnable_sink": sink})
            return out.sin().sum() + lse.exp().sum()

        return grad(total, (0, 1, 2, 3))(q, k, v, options["learnable_sink"])

    actual = vmap(partial(gradients, attend=partial(warploom.flash_attn_varlen_func, return_lse=True)))
    expected = zip(*(gradients(value, oracle.attention) for value in values[name]), strict=True)
    assert_within(1e-12, actual(values[name]), map(torch.stack, expected))


def test_jacobians():
    q, k, v = normal(*[(1, 3, 2, 4)] * 3)
    expected = jacrev(lambda *x: oracle.attention(*x, causal=True)[0], (0, 1, 2))(q, k, v)
    assert_within(1e-12, jacrev(causal, (0, 1, 2))(q, k, v), expected)
    assert_within(1e-12, torch.autograd.functional.jacobian(causal, (q, k, v), vectorize=True), expected)


def test_batched_gradients(place):
    upstream = torch.stack([D_OUT, K])
    expected = torch.stack([oracle.gradients(Q, K, V, each, causal=True)[0] for each in upstream])
    (q,) = leaves(Q)
    out = causal(q, K, V)
    by_flag = torch.autograd.grad(out, q, upstream, is_grads_batched=True, retain_graph=True)
    by_vmap = vmap(lambda d_out: torch.autograd.grad(out, q, d_out, retain_graph=True))(upstream)
    by_vjp = vmap(vjp(lambda q: causal(q, K, V), Q)[1])(upstream)
    assert_within(GRADIENT_BUDGET, [*by_flag, *by_vmap, *by_vjp], [expected] * 3)


def test_dropout_follows_vmaps_randomness():
    queries, attend = Q.expand(2, *Q.shape), partial(causal, k=K, v=V, dropout_p=0.5)
    assert torch.equal(*vmap(attend, randomness="same")(queries))
    assert not torch.equal(*vmap(attend, randomness="different")(queries))


def test_vmap_over_fp8_and_pages():
    step = Step.normal(2, [20, 7], key_heads=2, dim=16, cache=FP8)
    k, v, table = step.paged(4)
    dense = partial(warploom.flash_attn_func, k=step.k, v=step.v, **step.options)
    queries = torch.stack([step.q, -step.q])
    for attend in dense, lambda q: step._replace(q=q).attend(k, v, table)[0]:
        assert_identical(vmap(attend)(queries), torch.stack([attend(q) for q in queries]))


def test_functionalize(place):
    assert_identical(torch.func.functionalize(causal)(Q, K, V), causal(Q, K, V))


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_flops_are_counted_as_for_torchs_flash_attention(place):
    product = 2 * 6 * 6 * 2 * 64
    with torch.inference_mode():
        assert counted(lambda: causal(Q, K, V)) == 2 * product
    program = WAYS["exported"]()
    assert counted(lambda: loss(*leaves(Q, K, V), program).backward()) == 7 * product
    assert counted(loss(*leaves(Q, K, V)).backward) == 5 * product


def test_flops_follow_the_lengths():
    q, k, v = normal((9, 4, 8), (7, 2, 8), (7, 2, 16))
    flops = counted(lambda: warploom.flash_attn_varlen_func(q, k, v, ints(0, 4, 9), ints(0, 1, 7)))
    assert flops == 2 * (4 * 1 + 5 * 6) * 4 * (8 + 16)


class ByPasses(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(q, k, v):
        return warploom.flash_attn_forward(q, k, v, causal=True)[0]

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, d_out):
        results = warploom.flash_attn_forward(*ctx.saved_tensors, causal=True)
        dq = torch.empty_like(ctx.saved_tensors[0])
        return dq, *warploom.flash_attn_backward(d_out, *ctx.saved_tensors, *results, dq=dq, causal=True)[1:]


def test_the_passes_serve_a_users_function_under_a_transform():
    by_passes, expected = partial(loss, attend=ByPasses.apply), grad(loss)(Q)
    assert_identical(grad(by_passes)(Q), expected)
    assert_identical(vmap(grad(by_passes))(Q[None])[0], expected)
    (q,) = leaves(Q)
    assert_identical(torch.autograd.grad(by_passes(q), q)[0], expected)
    assert not warploom.flash_attn_forward(q, K, V)[0].requires_grad
    with pytest.raises(NotImplementedError, match="flash_attn_backward is outside autograd"):
        grad(lambda q: grad(by_passes)(q).sum())(Q)


def into_a_buffer(q):
    warploom.flash_attn_forward(q, K, V, out=(out := torch.empty_like(q)))
    return out


@pytest.mark.parametrize(
    "call",
    [
        lambda x: warploom.flash_attn_forward(x, K, V)[0],
        lambda x: warploom.flash_attn_forward(Q, K, V, learnable_sink=x[0, 0, :, 0])[1],
        lambda x: vmap(lambda v: warploom.flash_attn_forward(Q, K, v)[0])(x[None]),
        lambda x: warploom.flash_attn_backward(x, Q, K, V, *warploom.flash_attn_forward(Q, K, V))[0],
        into_a_buffer,
    ],
)
def test_a_transform_cannot_differentiate_the_passes(call):
    with pytest.raises(NotImplementedError, match="ward is outside autograd"):
        grad(lambda x: call(x).sum())(Q)
    assert_identical(grad(lambda x: (call(x).detach().sum() * 0 + x).sum())(Q), torch.ones_like(Q))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace_records_the_operator(place):
    def packed(q, offsets):
        return warploom.flash_attn_varlen_func(q, q, q, offsets, offsets, causal=True)

    traced = torch.jit.trace(packed, (Q[0], ints(0, 2, 6)))
    for inputs in (K[0], ints(0, 5, 6)), (K[0, :5, :, :56], ints(0, 1, 3, 5)):
        assert_identical(traced(*inputs), packed(*inputs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_helpers_are_right_under_vmap_or_raise():
    x, mask = Q[0].float().view(2, 3, 2, 64), torch.tensor([[1, 0], [0, 0], [1, 1]])
    assert_identical(vmap(lambda x: warploom.unpad_input(x, mask)[0])(x), x[:, mask.bool()])
    with pytest.raises(RuntimeError, match="vmap"):
        vmap(warploom.unpad_input)(x, mask.expand(2, 3, 2))
    weight, scale = (8 * K[0, 0]).to(torch.int8), torch.ones(2)
    with pytest.raises(RuntimeError, match="Batching rule"):
        vmap(warploom.quantized_linear, (0, None, None))(x, weight, scale)
