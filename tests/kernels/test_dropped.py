"""New rows that overflow a cache are dropped, and the queries stay where they would have stood."""

import pytest
import torch

import warploom
from tests import oracle
from tests.kernels.cases import OUT_BUDGET
from tests.serving.caches import Step
from tests.tracing import ints
from warploom.core.arguments import make_problem
from warploom.interface import dispatch, launch

CAPACITY, NEW = 144, 6


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window_size": (2, 0)},
        {"window_size": (-1, 1)},
        pytest.param({"alibi_slopes": torch.tensor([0.5, 0.1, 0.02, 0.3])}, marks=pytest.mark.wide),
    ],
    ids=str,
)
def test_an_append_past_the_end(machine, options, splits):
    """One sequence fits, one overflows a little, and one is already full."""
    before = [9, CAPACITY - 2, CAPACITY]
    step = Step.normal(NEW, [length + NEW for length in before], **{"causal": False, **options})
    k, v, table = step._replace(lengths=before).paged(16, filler=1.0)
    new = [torch.stack([x[n, first : first + NEW] for n, first in enumerate(before)]) for x in step[1:3]]
    named = {"cache_seqlens": ints(*before), "page_table": table[:, : CAPACITY // 16], **step.options}

    def attend(put):
        tensors = (put(x.clone()) for x in (step.q, k, v, *new))
        given = {name: put(value) for name, value in named.items()}
        return warploom.flash_attn_with_kvcache(*tensors, num_splits=splits, return_lse=True, **given)

    with machine.running():
        out, lse = attend(machine.put)
    wanted, wanted_lse = attend(lambda x: x.double() if getattr(x, "dtype", None) == step.q.dtype else x)
    assert oracle.relative_error(out, wanted) < OUT_BUDGET[step.q.dtype]
    torch.testing.assert_close(lse.cpu().double(), wanted_lse, rtol=1e-6, atol=2e-4)
    if step.options["causal"]:  # the rows that fit cannot tell that the cache is too small
        assert oracle.relative_error(out[1, :2], step.expected()[0][1, :2]) < OUT_BUDGET[step.q.dtype]


@pytest.mark.parametrize("window", [(-1, 1), (2**31 - 1, 1)], ids=str)
def test_any_count_of_dropped_keys_is_safe(machine, window):
    """A negative count is none. A huge one puts every key behind every query."""
    step = Step.normal(3, [40, 40, 40], causal=False, window_size=window)
    k, v, table = map(machine.put, step.paged(16))
    q, used = machine.put(step.q), machine.put(ints(*step.lengths))
    problem = make_problem(q, k, v, page_table=table, seqused_k=used, window_size=window)
    problem = problem._replace(dropped=machine.put(ints(-(2**31), 1000, 2**31 - 1)))
    with machine.running():
        out, _ = launch.forward(problem, dispatch.route(problem))
    unmasked = step._replace(options={}).expected()[0]
    wanted = torch.cat([step.expected()[0][:1], unmasked[1:]])
    assert oracle.relative_error(out, wanted) < OUT_BUDGET[step.q.dtype]
