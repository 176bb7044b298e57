"""The PyTorch path against the float64 oracle."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import warploom
from tests import oracle
from tests.tracing import Trace, assert_identical, ints
from warploom.core.arguments import make_problem
from warploom.reference import attention as reference
from warploom.reference.attention import fused, schedule

FUSED_OP = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["read", "unread"])
def lengths_are(request, monkeypatch):
    """Run with the CPU's schedule, and again with the one that an accelerator gets."""
    if request.param == "unread":
        hide_lengths(monkeypatch)


def as_on_a_device(monkeypatch):
    for module in (schedule, fused):
        monkeypatch.setattr(module, "on_host", lambda _: False)


def hide_lengths(monkeypatch):
    as_on_a_device(monkeypatch)
    monkeypatch.setattr(schedule, "_may_wait", lambda _: False)


def operands(q_rows, k_rows, heads=4, key_heads=2, dim=16, v_dim=None, dtype=torch.float64):
    shapes = (*q_rows, heads, dim), (*k_rows, key_heads, dim), (*k_rows, key_heads, v_dim or dim)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def attend(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    if cu_seqlens_q is None and cu_seqlens_k is None and not {"seqused_q", "seqused_k"} & options.keys():
        return warploom.flash_attn_func(q, k, v, return_lse=True, **options)
    return warploom.flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=True, **options)


def both_passes(q, k, v, d_out, d_lse=None, learnable_sink=None, **options):
    """Return out, the LSE and the gradients."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v, learnable_sink) if x is not None]
    sink = leaves[3] if learnable_sink is not None else None
    out, lse = attend(*leaves[:3], learnable_sink=sink, **options)
    outputs, seeds = ([out], [d_out]) if d_lse is None else ([out, lse], [d_out, d_lse.to(lse.dtype)])
    return out, lse, *torch.autograd.grad(outputs, leaves, seeds)


def check(q, k, v, with_d_lse=False, **options):
    """Compare both passes on float64 inputs."""
    out, lse = oracle.attention(q, k, v, **options)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse) if with_d_lse else None
    actual = both_passes(q, k, v, d_out, d_lse, **options)
    expected = (out, lse, *oracle.gradients(q, k, v, d_out, d_lse, **options))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    assert actual[0].is_contiguous()
    assert actual[1].is_contiguous()


@st.composite
def sides(draw, name, batch):
    """The leading shape of one side, and its length options."""
    length = st.sampled_from([0, 1, 2, 7, 64, 127, 128, 129, 200, 530])
    options = {}
    if draw(st.booleans()):
        spans = [draw(length) for _ in range(batch)]
        offsets = ints(draw(st.integers(0, 3)), *spans).cumsum(0, dtype=torch.int32)
        rows, options[f"cu_seqlens_{name}"] = (int(offsets[-1]) + draw(st.integers(0, 3)),), offsets
    else:
        rows = (batch, draw(length))
        spans = [rows[1]] * batch
    if draw(st.booleans()):
        options[f"seqused_{name}"] = ints(*(span - draw(st.integers(0, span)) for span in spans))
    return rows, options


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_mix_of_layouts_and_options(data):
    draw = data.draw
    torch.manual_seed(0)
    batch = draw(st.integers(1, 3))
    (q_rows, q_options), (k_rows, k_options) = draw(sides("q", batch)), draw(sides("k", batch))
    side = st.sampled_from([-1, None, 0, 1, 30, 128, 2**31 - 1])
    options = {"causal": draw(st.booleans()), "bottom_right": draw(st.booleans())}
    extras = {
        "window_size": (draw(side), draw(side)),
        "softmax_scale": draw(st.sampled_from([0.0, -0.3, 1.5])),
        "softcap": 1.5,
        "alibi_slopes": torch.rand(draw(st.sampled_from([(4,), (batch, 4)]))),
        "learnable_sink": torch.randn(4).double(),
    }
    options |= {name: extras[name] for name in draw(st.sets(st.sampled_from(sorted(extras))))}
    key_heads, v_dim = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([8, 8, 5]))
    q, k, v = operands(q_rows, k_rows, key_heads=key_heads, dim=8, v_dim=v_dim)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if draw(st.booleans()):
            hide_lengths(monkeypatch)
        check(q, k, v, draw(st.booleans()), **q_options, **k_options, **options)


@pytest.mark.parametrize("bottom_right", [True, False])
@pytest.mark.parametrize(("len_q", "len_k"), [(130, 3), (1, 600), (129, 600), (200, 200), (300, 129)])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (-1, 2), (0, 0), (40, 3), (198, 0), (199, -1)])
def test_dense_masks(len_q, len_k, window, bottom_right):
    check(*operands((2, len_q), (2, len_k), heads=2, dim=8), window_size=window, bottom_right=bottom_right)


@pytest.mark.parametrize(
    ("dtype", "budget"), [(torch.bfloat16, 5e-3), (torch.half, 1e-3), (torch.float, 2e-6)]
)
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (70, 0), "softcap": 5.0}])
def test_accuracy_of_each_dtype(dtype, budget, options):
    q, k, v = operands((1, 200), (1, 200), dim=64, dtype=dtype)
    d_out = torch.randn_like(q)
    actual = both_passes(q, k, v, d_out, **options)
    expected = (*oracle.attention(q, k, v, **options), *oracle.gradients(q, k, v, d_out, **options))
    assert [x.dtype for x in actual] == [dtype, torch.float32, dtype, dtype, dtype]
    assert all(oracle.relative_error(*pair) < budget for pair in zip(actual, expected, strict=True))


def test_a_side_of_any_size_is_unbounded():
    inputs = operands((1, 5), (1, 9))
    assert_identical(attend(*inputs, window_size=(2**80, 1)), attend(*inputs, window_size=(None, 1)))
    assert_identical(attend(*inputs, window_size=(1, 2**63 - 1)), attend(*inputs, window_size=(1, -1)))


@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-60, 1e30, -1e300])
def test_any_finite_scale(scale):
    q, k, v = operands((1, 8), (1, 8), dtype=torch.float32)
    out, _, *gradients = both_passes(q, k, v, torch.ones_like(q), causal=True, softmax_scale=scale)
    assert oracle.relative_error(out, oracle.attention(q, k, v, causal=True, softmax_scale=scale)[0]) < 1e-6
    assert not any(x.isnan().any() for x in gradients)


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (50, 0)}])
@pytest.mark.parametrize(("q_value", "k_value"), [(4.0, -4.0), (32.0, -32.0), (133120.0, 133120.0)])
def test_extreme_logits(q_value, k_value, options):
    q, k, v = operands((1, 65), (1, 65), dim=64, dtype=torch.bfloat16)
    q, k = q.fill_(q_value), k.fill_(k_value)
    out, _, *gradients = both_passes(q, k, v, torch.randn_like(q), **options)
    assert oracle.relative_error(out, oracle.attention(q, k, v, **options)[0]) < 5e-3
    assert all(x.isfinite().all() for x in gradients)


def test_a_loss_on_the_lse_alone():
    q, k, v = operands((1, 9), (1, 5))
    lse = attend(q.requires_grad_(), k, v, causal=True)[1]
    lse.square().sum().backward()  # sends -inf back to the four rows that have no key
    expected = oracle.gradients(
        q, k, v, torch.zeros_like(q), 2 * lse.detach().nan_to_num(0, 0, 0), causal=True
    )
    torch.testing.assert_close(q.grad, expected[0])


@pytest.mark.usefixtures("lengths_are")
def test_sinks_of_minus_infinity_are_no_sinks():
    sink = torch.tensor([-math.inf, 0.5, -math.inf, 300.0]).double()
    lengths = {"cu_seqlens_q": ints(1, 5, 9), "cu_seqlens_k": ints(0, 0, 2)}
    check(*operands((10,), (3,)), with_d_lse=True, learnable_sink=sink, causal=True, **lengths)


@pytest.mark.usefixtures("lengths_are")
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("clean", [slice(2, 5), slice(7, 140), slice(150, 153)])
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (9, 2), "softcap": 3.0}])
def test_other_rows_change_no_bit(poison, clean, options):
    lengths = {"cu_seqlens_q": ints(2, 7, 150, 153), "seqused_q": ints(3, 133, 3)}
    options = options | lengths | {name.replace("_q", "_k"): x for name, x in lengths.items()}
    inputs = [*operands((156,), (156,), dtype=torch.bfloat16), torch.randn(156, 4, 16).bfloat16()]
    poisoned = [torch.full_like(x, poison) for x in inputs]
    for target, source in zip(poisoned, inputs, strict=True):
        target[clean] = source[clean]
    unused = [0, 1, 5, 6, *range(140, 150), 153, 154, 155]
    results = zip(both_passes(*poisoned, **options), both_passes(*inputs, **options), strict=True)
    for actual, expected in results:
        is_lse = actual.ndim == 2
        actual, expected = (actual.T, expected.T) if is_lse else (actual, expected)
        bits = torch.int32 if is_lse else torch.int16
        assert torch.equal(actual[clean].view(bits), expected[clean].view(bits))
        assert (actual[unused] == (-math.inf if is_lse else 0)).all()


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 2.0}])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("length", [3, 40])
def test_nan_in_a_visible_row_stays_visible(options, operand, length):
    inputs = operands((1, length), (1, length), dtype=torch.bfloat16)
    inputs[operand][0, 0, 0, 0] = math.nan
    out = attend(*inputs, **options)[0]
    assert out[0, 0, 0].isnan().any()
    assert out[:, :, 2:].isfinite().all()


@pytest.mark.usefixtures("lengths_are")
@pytest.mark.parametrize(
    ("q_rows", "k_rows", "lengths"),
    [
        ((0, 4), (0, 4), {}),
        ((2, 0), (2, 4), {}),
        ((2, 4), (2, 0), {}),
        ((3,), (3,), {"cu_seqlens_q": ints(0), "cu_seqlens_k": ints(0)}),
        ((3,), (0,), {"cu_seqlens_q": ints(0, 3), "cu_seqlens_k": ints(0, 0)}),
        ((7,), (9,), {"cu_seqlens_q": ints(0, 0, 4, 7), "cu_seqlens_k": ints(0, 5, 5, 9)}),
    ],
)
@pytest.mark.parametrize("sink", [None, torch.arange(4.0).double()])
def test_empty(q_rows, k_rows, lengths, sink):
    check(*operands(q_rows, k_rows), learnable_sink=sink, **lengths)


@pytest.mark.usefixtures("lengths_are")
@pytest.mark.parametrize(
    ("offsets", "used", "clamped_offsets", "clamped_used"),
    [
        ((0, 256, 512, 768), (999, 5, 5), (0, 256, 256, 256), (256, 0, 0)),
        ((0, 200, 100, 256), (-4, 9, 2**31 - 1), (0, 200, 200, 256), (0, 0, 56)),
        ((-(2**31), 2**31 - 1), (100,), (0, 256), (100,)),
    ],
)
def test_bad_lengths_are_clamped(offsets, used, clamped_offsets, clamped_used):
    q, k, v = operands((256,), (256,))

    def run(function, offsets, used):
        return function(q, k, v, ints(*offsets), ints(*offsets), seqused_q=ints(*used), seqused_k=ints(*used))

    torch.testing.assert_close(
        run(attend, offsets, used), run(oracle.attention, clamped_offsets, clamped_used)
    )


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (9, 0)}])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], dim=-1)[..., 1:17],
        lambda x: x[:, :, :1].expand_as(x),
        lambda x: x[:, :1].expand_as(x),
        lambda x: x[:1, :1, :1, :1].expand_as(x),
    ],
)
def test_strided_inputs_and_gradients(view, options):
    inputs = [view(x) for x in (*operands((2, 65), (2, 65)), torch.randn(2, 65, 4, 16).double())]
    actual = both_passes(*inputs, **options)
    torch.testing.assert_close(actual, both_passes(*(x.contiguous() for x in inputs), **options))
    assert actual[0].is_contiguous()


@pytest.mark.parametrize("with_d_lse", [False, True])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}])
def test_backward_of_one_shard_from_merged_results(options, with_d_lse):
    q, k, v = operands((2, 70), (2, 90))
    out, lse = oracle.attention(q, k, v, **options)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse) if with_d_lse else None
    shards = [make_problem(q, k[:, keys], v[:, keys], **options) for keys in (slice(40), slice(40, 90))]
    dq, dk, dv, d_sink = zip(*(reference.backward(x, out, lse, d_out, d_lse) for x in shards), strict=True)
    expected = oracle.gradients(q, k, v, d_out, d_lse, **options)
    torch.testing.assert_close((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), expected)
    assert d_sink == (None, None)


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (9, 0)}])
def test_autocast_casts_the_inputs_and_changes_nothing_else(options):
    inputs = [*operands((1, 40), (1, 40), dtype=torch.float32), torch.randn(1, 40, 4, 16)]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        actual = both_passes(*inputs, **options)
    out, lse, *gradients = both_passes(*(x.bfloat16() for x in inputs), **options)
    assert_identical(actual, (out, lse, *(x.float() for x in gradients)))


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (9, 0)}])
def test_checkpointing_and_in_place_edits(options):
    q, k, v = operands((1, 20), (1, 20))
    q.requires_grad_()
    out = checkpoint(lambda q: attend(q, k, v, **options)[0], q, use_reentrant=False)
    expected = oracle.gradients(q, k, v, torch.ones_like(q), **options)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q)[0], expected[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        attend(q, k, v, **options)[0].mul_(2).sum().backward()


def test_plain_calls_and_long_sequences_take_the_fused_kernel():
    with Trace() as dense:
        both_passes(*operands((2, 99), (2, 99)), torch.ones(2, 99, 4, 16).double(), causal=True)
    assert {FUSED_OP, f"{FUSED_OP}_backward"} <= set(dense.ops)
    assert "bmm" not in dense.ops
    with Trace() as packed:
        attend(*operands((303,), (303,)), ints(0, 100, 103, 303), ints(0, 100, 103, 303), causal=True)
    assert packed.ops.count(FUSED_OP) == 2


def test_public_sdpa_is_taken_only_where_it_is_right_and_linear():
    q, k, v = operands((2, 9), (2, 9))
    out = fused.public_sdpa(make_problem(q, k, v, causal=True))
    torch.testing.assert_close(out, oracle.attention(q, k, v, causal=True)[0])
    assert fused.public_sdpa(make_problem(q[:, :4], k, v, causal=True)) is None
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert fused.public_sdpa(make_problem(q, k, v, causal=True)) is None


@pytest.mark.parametrize("layout", ["dense", "packed", "packed unread"])
def test_a_window_costs_length_times_window(layout, monkeypatch):
    if layout == "packed unread":
        hide_lengths(monkeypatch)
    length, dim, window = 4096, 8, 128
    lengths = (
        {} if layout == "dense" else dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints(0, 999, length))
    )
    rows = (length,) if lengths else (1, length)
    q, k, v = operands(rows, rows, heads=1, key_heads=1, dim=dim)
    problem = make_problem(q, k, v, window_size=(window, 0), **lengths)
    with FlopCounterMode(display=False) as counter:
        reference.backward(problem, *reference.forward(problem), q, None)
    seven_products = 7 * 2 * dim * length * window
    assert seven_products < counter.get_total_flops() < 2.2 * seven_products


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (15, 0)}], ids=str)
def test_a_batch_on_a_device_costs_at_most_twice_its_needed_flops(packed, options, monkeypatch):
    as_on_a_device(monkeypatch)
    monkeypatch.setattr(schedule, "_FEW_SCORES", 2**12)  # so that a small batch will do
    used, dim = ints(*range(20, 120, 9), 0, 200), 8
    rows = (int(used.sum()),) if packed else (len(used), 200)
    names = ("cu_seqlens_q", "cu_seqlens_k") if packed else ("seqused_q", "seqused_k")
    lengths = dict.fromkeys(names, warploom.complete_cumsum(used) if packed else used)
    q, k, v = operands(rows, rows, heads=1, key_heads=1, dim=dim)
    problem = make_problem(q, k, v, **lengths, **options)
    with FlopCounterMode(display=False) as counter:
        out, lse = reference.forward(problem)
        gradients = reference.backward(problem, out, lse, q, None)[:3]
    seven_products = 7 * 2 * dim * sum(int(oracle.visible(n, n, **options).sum()) for n in used.tolist())
    assert seven_products <= counter.get_total_flops() <= 2 * seven_products
    torch.testing.assert_close((out, lse), oracle.attention(q, k, v, **lengths, **options))
    torch.testing.assert_close(gradients, oracle.gradients(q, k, v, q, **lengths, **options))


def test_a_cache_call_does_not_wait_for_its_lengths(monkeypatch):
    as_on_a_device(monkeypatch)
    monkeypatch.setattr(schedule, "_from_lengths", None)
    q, k, v = operands((2, 1), (2, 9))
    out = warploom.flash_attn_with_kvcache(q, k, v, cache_seqlens=ints(9, 4))
    torch.testing.assert_close(out, oracle.attention(q, k, v, seqused_k=ints(9, 4))[0])


def test_no_temporary_is_quadratic():
    q, k, v = operands((1, 2048), (1, 2048), heads=1, key_heads=1, dim=8, v_dim=4)
    with Trace() as trace:
        both_passes(q, k, v, v)
    assert trace.largest <= schedule.BLOCK_ROWS * schedule.TILE_KEYS


def test_lengths_that_cannot_be_read_are_covered():
    # A meta tensor has no values, so any read of one raises.
    q, k, v = (x.to("meta") for x in operands((300,), (2, 200)))
    lengths = {"cu_seqlens_q": ints(0, 9, 300).to("meta"), "seqused_k": ints(5, 9).to("meta")}
    problem = make_problem(q, k, v, causal=True, learnable_sink=q.new_zeros(4), **lengths)
    out, lse = reference.forward(problem)
    gradients = reference.backward(problem, out, lse, out, lse)
    assert [x.shape for x in gradients] == [x.shape for x in (q, k, v, problem.sink)]


def test_many_tiny_sequences_run_in_batches():
    q, k, v = operands((70_000,), (70_000,), heads=1, key_heads=1, dim=64, dtype=torch.bfloat16)
    offsets = torch.arange(70_001, dtype=torch.int32)
    with Trace() as trace:
        out, *_, dv = both_passes(q, k, v, q, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert_identical((out, dv), (v, q))
    assert len(trace.ops) < 5000
