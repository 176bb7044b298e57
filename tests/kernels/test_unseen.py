"""Keys that no row sees, and rows that see no key, may hold anything."""

import pytest
import torch
from torch import bfloat16

from tests import oracle
from tests.kernels.cases import (
    BIASED,
    CAUSAL,
    LATENT,
    PACKED,
    PACKED_WINDOW,
    SHIFTED,
    WIDEST,
    WINDOW,
    Variant,
    assert_same_bits,
)
from tests.serving.caches import FP8, Step

MORE = [
    Variant(bfloat16, 128, 128, "window", bottom_right=True),
    Variant(bfloat16, 128, 128, "window", bottom_right=True, ragged=True),
    Variant(bfloat16, 256, 256, "window", bottom_right=True),
    Variant(bfloat16, 256, 256, "window", bottom_right=True, ragged=True),
    Variant(bfloat16, 64, 64, "window", ragged=True, precise=True),
]
VARIANTS = [CAUSAL, SHIFTED, WINDOW, LATENT, PACKED, PACKED_WINDOW, WIDEST]


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def sequences(x, lengths):
    return x.split(lengths) if isinstance(lengths, list) else x


def poison(case, len_q, len_k):
    """Returns how many rows it filled."""
    mask = {
        name: case.options[name] for name in ("causal", "window_size", "bottom_right") if name in case.options
    }
    sides = [sequences(x, n) for x, n in zip(case[:4], (len_q, len_k, len_k, len_q), strict=True)]
    count = 0
    for q, k, v, d_out in zip(*sides, strict=True):
        visible = oracle.visible(len(q), len(k), **mask)
        keyless, unseen = ~visible.any(1), ~visible.any(0)
        q[keyless], d_out[keyless], k[unseen], v[unseen] = torch.inf, torch.nan, torch.nan, -torch.inf
        count += keyless.sum() + unseen.sum()
    return count


@pytest.mark.parametrize("variant", [*VARIANTS, *map(wide, [BIASED, *MORE])], ids=str)
def test_both_passes(machine, variant):
    """The edge of what is seen lies in the first CTA of a pair, and in the second."""
    lengths = [([9, 100], [100, 9]), ([140, 230], [230, 20])] if variant.ragged else [(9, 230), (100, 9)]
    poisoned = 0
    for len_q, len_k in lengths:
        case = variant.case(len_q, len_k, heads=1)
        expected = case.expected()
        if count := poison(case, len_q, len_k):
            case.judge(case.run(machine), expected)
        poisoned += count
    assert poisoned


def test_rows_with_a_sink_and_no_key_may_hold_anything(machine):
    case = SHIFTED.case(40, 9, heads=1, sinks=True)
    clean = case.check(machine)
    assert poison(case, 40, 9)
    assert_same_bits(case.run(machine), clean)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("page_size", "types"),
    [(16, {}), wide(None, {}), wide(16, {"cache": FP8}), wide(16, {"dtype": FP8})],
    ids=str,
)
def test_a_cache_behind_a_sliding_window(machine, page_size, types, splits):
    """Servers free those pages, and leave any number in the table."""
    len_q, left = 3, 140
    step = Step.normal(len_q, [300, 150, 20], window_size=(left, 0), **types)
    clean = step.check(machine, page_size and step.paged(page_size), num_splits=splits)
    firsts = [max(length - len_q - left, 0) for length in step.lengths]
    for sequence, first in enumerate(firsts):
        step.k[sequence, :first] = step.v[sequence, :first] = torch.nan
    cache = page_size and step.paged(page_size)
    if cache:
        cache.table[0, : firsts[0] // page_size] = -1
    assert_same_bits(step.run(machine, cache, num_splits=splits), clean)
