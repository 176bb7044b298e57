"""The calls as torch operators, and as torch's flash attention provider."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

import warploom
from tests import oracle
from tests.dropin.inputs import GRADIENT_BUDGET, OUT_BUDGET, assert_within, leaves, normal
from tests.kernels import test_precise as precise
from tests.kernels.cases import SHIFTED
from tests.serving.caches import Step
from tests.tracing import CAPTURES_OF_ANY_SIZE, Trace, assert_identical, capture, export, ints
from warploom.core.arguments import make_problem
from warploom.integrations import sdpa
from warploom.interface import ops

aten = torch.ops.aten


@pytest.fixture(params=["reference", "sm90", "sm100"])
def place(request):
    """Runs the test on the reference path, or under an emulator that it must reach."""
    with nullcontext() if request.param == "reference" else warploom.emulate(request.param) as device:
        yield
    assert device is None or device.launches


def transposed(length, seed=0):
    tensors = normal(*[(2, 2, length, 64)] * 3, dtype=torch.bfloat16, seed=seed)
    return leaves(*(x.transpose(1, 2) for x in tensors))


def causal(q, k, v):
    return warploom.flash_attn_func(q, k, v, causal=True)


def both_passes(function, operands):
    out = function(*operands)
    return out, *torch.autograd.grad(out, operands, out.detach())


def assert_as_eager(function, operands):
    actual, expected = both_passes(function, operands), both_passes(causal, operands)
    assert_identical(actual, expected)
    assert actual[0].stride() == expected[0].stride()


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_opcheck(place, packed):
    q, k, v = transposed(9)
    options = {"causal": True}
    if packed:
        q, k, v = leaves(*(x.flatten(0, 1) for x in (q, k, v)))
        options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], ints(0, 5, 18))
        options["learnable_sink"] = torch.zeros(2, requires_grad=True)
    arguments = ops.flatten(make_problem(q, k, v, **options), deterministic=False)
    assert set(torch.library.opcheck(torch.ops.warploom.attention.default, arguments).values()) == {"SUCCESS"}
    arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    out, lse, *_ = torch.ops.warploom.attention(*arguments)
    torch.library.opcheck(
        torch.ops.warploom.attention_backward.default, (out, lse, out, lse, None, None, *arguments)
    )


def test_opcheck_on_a_paged_cache(place):
    step = Step.normal(1, [40, 7])
    k, v, table = step.paged(16, filler=0.0)
    problem = make_problem(step.q, k, v, seqused_k=ints(40, 7), page_table=table, causal=True)
    results = torch.library.opcheck(torch.ops.warploom.attention.default, ops.flatten(problem, False))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_one_compiled_graph_serves_every_length(place, backend):
    torch.compiler.reset()
    compiled = torch.compile(causal, backend=backend, fullgraph=True, dynamic=True)
    assert_as_eager(compiled, transposed(12))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(compiled, transposed(20))


@pytest.mark.parametrize("how", CAPTURES_OF_ANY_SIZE)
def test_a_packed_graph_takes_other_lengths(how):
    def packed(x, cu):
        return warploom.flash_attn_varlen_func(x, x, x, cu, cu, x.shape[0], x.shape[0], window_size=(3, 0))

    (x,) = normal((30, 2, 8))
    graph = capture(packed, (x[:11], ints(0, 4, 11)), how, free_dims=[["tokens"], []])
    assert_identical(graph(x, ints(0, 21, 30)), packed(x, ints(0, 21, 30)))


def test_an_exported_program_is_one_operator_that_reaches_the_kernels(place, tmp_path):
    torch.export.save(
        export(causal, tuple(x.detach() for x in transposed(12)), "strict"), tmp_path / "saved.pt2"
    )
    program = torch.export.load(tmp_path / "saved.pt2")
    assert [node.target for node in program.graph.nodes].count(torch.ops.warploom.attention.default) == 1
    assert_as_eager(lambda *operands: program.module()(operands), transposed(12, seed=1))


@pytest.mark.parametrize("options", [{"precise": True}, {"dropout_p": 0.3}], ids=["precise", "dropout"])
def test_options_under_compile_on_the_reference_path(options):
    def function(q, k, v):
        return warploom.flash_attn_func(q, k, v, **options)

    results = []
    for each in function, capture(function, None, "aot_eager"):
        torch.manual_seed(0)
        results.append(both_passes(each, transposed(12)))
    assert_identical(*results)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_the_precise_kernels_run_under_compile(machine, backend):
    """What the forward keeps must pass through the graph, or dQ is as far off as the default's."""
    case = precise.with_offsets(precise.PACKED.case([40], [150], heads=1, d_lse=False))
    expected, placed = case.expected(), case.to(machine)

    def attend(q, k, v):
        return warploom.flash_attn_varlen_func(q, k, v, **placed.options, deterministic=True)

    operands = leaves(*placed[:3])
    with machine.running():
        out = capture(attend, None, backend)(*operands)
        gradients = torch.autograd.grad(out, operands, placed.d_out)
    assert [(spec.kind, spec.precise) for spec in machine.specs] == [("forward", True), ("backward", True)]
    assert_within(precise.BUDGET, [out, *gradients], [expected.out, expected.dq, expected.dk, expected.dv])

    q, k, v, d_out = (x[None] for x in case[:4])
    default = SHIFTED.case(40, 150, d_lse=False)._replace(q=q, k=k, v=v, d_out=d_out).run(machine)
    assert oracle.relative_error(default.dq[0], expected.dq) > 10 * precise.BUDGET


def test_autocast(place):
    q, k, v = leaves(*(x.float() for x in transposed(12)))
    with torch.autocast("cpu", torch.bfloat16):
        results = both_passes(causal, (q, k, v))
    assert [x.dtype for x in results] == [torch.bfloat16] + [torch.float32] * 3
    assert_identical([x.bfloat16() for x in results], both_passes(causal, transposed(12)))


def test_activation_checkpointing(place):
    assert_as_eager(lambda *operands: checkpoint(causal, *operands, use_reentrant=False), transposed(12))


def test_an_eager_call_goes_round_the_dispatcher(place):
    with Trace() as trace:
        both_passes(causal, transposed(12))
    assert not {"attention", "attention_backward"} & set(trace.ops)


def test_importing_registers_the_provider_and_leaves_it_inactive():
    assert torch.nn.attention.current_flash_attention_impl() is None
    torch.nn.attention.activate_flash_attention_impl("warploom")
    try:
        assert torch.nn.attention.current_flash_attention_impl() == "warploom"
        assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CUDA")
    finally:
        torch.nn.attention.restore_flash_attention_impl()


@pytest.fixture
def provided(machine):
    """torch has these ops only for CUDA, so without a GPU the same override goes on the CPU's key."""
    override = sdpa.Override(machine.device.type.upper())
    yield machine
    override.remove()


def test_torchs_varlen_call_reaches_the_kernels(provided):
    q, k, v, d_out = normal(*[(30, 2, 64)] * 4, dtype=torch.bfloat16)
    operands, cu = leaves(*map(provided.put, (q, k, v))), ints(0, 11, 30)
    with provided.running():
        out = varlen_attn(*operands, provided.put(cu), provided.put(cu), 19, 19, window_size=(-1, 0))
        gradients = torch.autograd.grad(out, operands, provided.put(d_out))
    options = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "causal": True}
    assert_within(OUT_BUDGET, [out], oracle.attention(q, k, v, **options)[:1])
    assert_within(GRADIENT_BUDGET, gradients, oracle.gradients(q, k, v, d_out, **options))


def test_the_flash_op_of_sdpa_reaches_the_kernels(provided):
    q, k, v, d_out = normal(*[(2, 20, 2, 64)] * 4, dtype=torch.bfloat16)
    operands = leaves(*(provided.put(x).transpose(1, 2) for x in (q, k, v)))
    with provided.running():
        out, *_ = aten._scaled_dot_product_flash_attention(*operands, 0.0, True)
        gradients = torch.autograd.grad(out, operands, provided.put(d_out).transpose(1, 2))
    assert_within(OUT_BUDGET, [out.transpose(1, 2)], oracle.attention(q, k, v, causal=True)[:1])
    assert_within(
        GRADIENT_BUDGET, [x.transpose(1, 2) for x in gradients], oracle.gradients(q, k, v, d_out, causal=True)
    )
