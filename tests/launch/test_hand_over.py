"""On a GPU with no kernels, calls go to torch's flash attention. A stand-in serves its ops on the CPU."""

import itertools
import math

import pytest
import torch

import warploom
from tests import oracle
from tests.kernels.cases import SHIFTED
from tests.mock_cuda.site import torch_attention
from tests.tracing import Trace, ints
from warploom.core.arguments import make_problem
from warploom.integrations import sdpa
from warploom.interface import notices
from warploom.reference.attention import flash, passes

OPS = {"_flash_attention_forward", "_flash_attention_backward"}
MASKS = [
    {},
    {"causal": True},
    {"window_size": (5, 2)},
    {"window_size": (9, None)},
    {"window_size": (None, 31)},
]
LENGTHS = [(20, 20), (7, 30), (1, 30), (45, 12), ([9, 0, 30], [14, 3, 11]), ([1, 0], [5, 5]), (6, [9, 0, 2])]


@pytest.fixture(autouse=True)
def torchs_flash(monkeypatch):
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", torch_attention.flash_forward, "CPU")
    library.impl("_flash_attention_backward", torch_attention.flash_backward, "CPU")
    monkeypatch.setattr(flash, "is_available", lambda problem: problem.q.itemsize == 2)
    yield
    library._destroy()


def check(case):
    """Returns the ops of torch's flash attention that ran."""
    with Trace() as trace:
        results = case.attend()
    case.judge(results, case.expected())
    return OPS & set(trace.ops)


@pytest.mark.parametrize(("lengths", "mask"), list(itertools.product(LENGTHS, MASKS)), ids=str)
def test_it_is_handed_over_only_where_the_meaning_is_the_same(lengths, mask):
    for bottom_right in True, False:
        case = SHIFTED._replace(mask="full").case(*lengths, d_lse=False, **mask, bottom_right=bottom_right)
        ran = check(case)
        if not mask or (bottom_right and (lengths != (45, 12) or "causal" in mask)):
            assert ran == OPS


def test_rows_outside_the_sequences_give_zero_and_bad_offsets_are_clamped():
    case = SHIFTED.case([10, 20], [10, 20], d_lse=False)
    clamped = case.with_options(cu_seqlens_q=ints(3, 9, 9, 25), cu_seqlens_k=ints(2, 20, 20, 30))
    assert check(clamped) == OPS
    bad = clamped.with_options(cu_seqlens_q=ints(3, 9, -4, 25), cu_seqlens_k=ints(2, 20, 11, 99))
    assert all(map(torch.equal, bad.attend()[:5], clamped.attend()[:5]))


@pytest.mark.parametrize("lengths", [(20, 30), ([20, 0, 25], [30, 30, 30])], ids=str)
@pytest.mark.parametrize("sides", ["q", "k", "qk"])
def test_padding_is_handed_over_and_may_hold_nan(lengths, sides):
    case = SHIFTED.case(*lengths, batch=3, d_lse=False)
    used = {"seqused_q": ints(7, 0, 20), "seqused_k": ints(30, 4, 11)}
    case = case.with_options(**{name: x for name, x in used.items() if name[-1] in sides})
    expected = case.expected()
    if "k" in sides:
        case.k.view(3, 30, 1, 64)[1, 4:] = case.v.view(3, 30, 1, 64)[1, 4:] = math.nan
    with Trace() as trace:
        case.judge(case.attend(), expected)
    assert set(trace.ops) >= OPS


@pytest.mark.parametrize("rows", [1, 3])
def test_a_cache_is_handed_over_with_its_lengths(rows):
    (q, k, v), used = SHIFTED.case(rows, 40, batch=3)[:3], ints(17, 0, 99)
    k[0, 17:] = v[0, 17:] = math.nan
    with Trace() as trace:
        out, lse = warploom.flash_attn_with_kvcache(q, k, v, cache_seqlens=used, causal=True, return_lse=True)
    expected, expected_lse = oracle.attention(q, k, v, seqused_k=used.clamp(max=40), causal=True)
    assert "_flash_attention_forward" in trace.ops
    assert oracle.relative_error(out, expected) < 0.005
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "option", [{"softcap": 2.0}, {"sinks": True}, {"precise": True}, {"softmax_scale": -0.1}]
)
def test_what_torch_lacks_stays_here(option):
    assert not check(SHIFTED.case(20, 30, d_lse=False, **option))


def test_many_documents_get_a_grid_for_the_longest_and_not_for_all_tokens(monkeypatch):
    case = SHIFTED._replace(mask="window").case([9, 0, 30], [14, 3, 11], d_lse=False)
    monkeypatch.setattr(flash, "_MOST_IDLE_BLOCKS", 0)
    assert check(case) == OPS
    assert [side.longest for side in flash._sides(make_problem(*case[:3], **case.options))] == [30, 30]


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_torchs_backward(deterministic, monkeypatch):
    seen, backward = [], flash.backward
    monkeypatch.setattr(
        flash,
        "backward",
        lambda *x: seen.append(torch.are_deterministic_algorithms_enabled()) or backward(*x),
    )
    monkeypatch.setattr(passes, "_sums_in_any_order", lambda _: True)
    check(SHIFTED.case(20, 30, d_lse=False)._replace(deterministic=deterministic))
    assert (seen, torch.are_deterministic_algorithms_enabled()) == ([deterministic], False)


def test_a_gradient_for_the_lse_keeps_the_backward_here():
    assert check(SHIFTED.case(20, 30)) == {"_flash_attention_forward"}


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_the_provider_passes_on_what_no_kernel_takes(monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())
    override, (q, k, v) = sdpa.Override("CPU"), SHIFTED.case(20, 30)[:3]
    try:
        with pytest.warns(RuntimeWarning, match="takes torch's own flash attention: q is on cpu"):
            out = torch.ops.aten._flash_attention_forward(q, k, v, None, None, 20, 30, 0.5, True, False)[0]
    finally:
        override.remove()
    assert out.equal(torch_attention.flash_forward(q, k, v, None, None, 20, 30, 0.5, True, False)[0])
