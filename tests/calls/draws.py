"""Random problems for test_combinations.py. A new option joins with one entry in `FEATURES`."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import bfloat16, float16, float32, float64

from tests import oracle
from tests.kernels.cases import Variant
from tests.large.cases import lists_for
from tests.tracing import ints

EDGES = [1, 2, 3, 7, 16, 33, 63, 64, 65, 127, 128, 129, 150]


class Feature(NamedTuple):
    options: Callable  # of the random generator and the case
    # Whether it needs its own kernel. On shared kernels it then follows the variant's field of its name.
    compiles: bool = False


def _uniform(rng, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))


def _slopes(rng, case):
    batch = len(sequences(case))
    return {"alibi_slopes": _uniform(rng, *rng.choice([[], [batch]]), case.q.shape[-2]) / 8}


def _ranges(rng, case):
    ends = _uniform(rng, *case.q.shape[:-2], rng.choice([1, 2]), 2).sort().values
    return {"key_ranges": (ends * (EDGES[-1] + 40) - 40).int()}


def _is_large(case):
    return max(case.q.shape[-1], case.v.shape[-1]) > 256


def _matrix(rng, case, name):
    """Only a dense call takes one, and no kernel for large heads takes a bias."""
    if any("seq" in option for option in case.options) or (name == "bias" and _is_large(case)):
        return {}
    batch, len_q, heads, _ = case.q.shape
    values = _uniform(rng, *(rng.choice([1, side]) for side in (batch, heads, len_q)), case.k.shape[1])
    return {name: values < 0.7 if name == "mask" else (4 * values - 2).masked_fill(values < 0.1, -torch.inf)}


def _lists(rng, case):
    return {"key_indices": lists_for(case.q, EDGES[-1], rng.choice([1, 33, 140]), rng.getrandbits(32))}


FEATURES = {
    "scale": Feature(lambda rng, case: {"softmax_scale": rng.uniform(0.3, 1.3) * case.q.shape[-1] ** -0.5}),
    "sinks": Feature(lambda rng, case: {"learnable_sink": 6 * _uniform(rng, case.q.shape[-2]) - 2}),
    "negative_scale": Feature(lambda rng, case: {"softmax_scale": -(case.q.shape[-1] ** -0.5)}, True),
    "softcap": Feature(lambda rng, case: {"softcap": rng.choice([2.0, 5.0])}, True),
    "alibi": Feature(_slopes, True),
    "precise": Feature(lambda rng, case: {"precise": True}, True),
    "ranges": Feature(_ranges, True),
    "matrix": Feature(lambda rng, case: _matrix(rng, case, "mask"), True),
    "bias": Feature(lambda rng, case: _matrix(rng, case, "bias"), True),
    "lists": Feature(_lists, True),
}


def any_variant(rng, on_kernels):
    dims = [32, 40, 64, 96, 128, 192, 256, 320, 512] if on_kernels else [4, 8, 24]
    dtypes = [bfloat16, float16] if on_kernels else [bfloat16, float16, float32, float64]
    dim, mask = rng.choice(dims), rng.choice(["full", "causal", "window"])
    flags = {name: rng.random() < 0.5 for name in ("bottom_right", "ragged", "deterministic")}
    return Variant(rng.choice(dtypes), dim, rng.choice([dim, dim, rng.choice(dims)]), mask, **flags)


def draw_case(rng, variant, shared, group=None, longest_q=EDGES[-1]):
    """With `shared`, the case needs no kernels but the variant's."""
    batch, key_heads = rng.randint(1, 3), rng.randint(1, 2)
    most = rng.choice([n for n in EDGES if n <= longest_q]), rng.choice(EDGES)
    if variant.bottom_right and most[0] == most[1] and shared:
        most = most[0], most[1] + 1  # or else it would take the kernel that has no offset
    rows, options = list(most), {}
    layouts = ["dense", "packed", "padded", "packed and padded"] if variant.ragged else ["dense"]
    layout_q = rng.choice(layouts)
    layout_k = rng.choice(layouts[1:] if variant.ragged and layout_q == "dense" else layouts)
    for index, (side, layout) in enumerate([("q", layout_q), ("k", layout_k)]):
        spans = [most[index]] * batch
        if "packed" in layout:
            spans[1:] = [rng.choice([0, 1, rng.randint(0, most[index])]) for _ in spans[1:]]
            rng.shuffle(spans)
            rows[index] = spans
        if "padded" in layout:
            options[f"seqused_{side}"] = ints(*(rng.choice([span, rng.randint(0, span)]) for span in spans))
    if variant.mask == "window":
        sides = [0, 1, 9, 70, 200] if shared else [-1, 0, 1, 9, 70, 600]
        options["window_size"] = rng.choice(sides), rng.choice(sides)
    heads = key_heads * (group or rng.choice([1, 1, 2, 3]))
    shape = {"batch": batch, "heads": heads, "key_heads": key_heads, "d_lse": rng.random() < 0.5}
    case = variant.case(*rows, **shape, seed=rng.getrandbits(32), **options)
    for name, feature in FEATURES.items():
        if getattr(variant, name, False) if shared and feature.compiles else rng.random() < 0.3:
            case = case.with_options(**feature.options(rng, case))
    return case


def sequences(case):
    """For each sequence, the index of its rows in q and of its rows in k."""
    sides = (
        oracle.rows_of(x, case.options.get(f"cu_seqlens_{side}"), case.options.get(f"seqused_{side}"))
        for x, side in ((case.q, "q"), (case.k, "k"))
    )
    return list(zip(*sides, strict=True))


def with_nan_where_unused(case):
    """NaN in each key that no row sees, and in q and dO of each row that sees no key."""
    poisoned = [torch.full_like(x, torch.nan) for x in case[:4]]
    mask = {
        name: x for name, x in case.options.items() if name in inspect.signature(oracle.visible).parameters
    }
    for queries, keys in sequences(case):
        seen = oracle.visible(len(case.q[queries]), len(case.k[keys]), **mask)
        sides = (queries, seen.any(1)), (keys, seen.any(0))
        for x, clean, (rows, live) in zip(poisoned, case[:4], (*sides, *reversed(sides)), strict=True):
            x[rows][live] = clean[rows][live]
    return case._replace(**dict(zip(case._fields, poisoned, strict=False)))


LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3),  # heads first
    lambda x: torch.stack([x * torch.nan, x], -3)[..., 1, :, :],  # a slice of a packed buffer
    lambda x: torch.cat([x[..., :1] * torch.nan, x], -1)[..., 1:],  # misaligned
    lambda x: x.mT.contiguous().mT,  # the dim is not the last stride
]


def in_any_layout(rng, case):
    return case._replace(
        **{name: rng.choice(LAYOUTS)(x) for name, x in zip(case._fields, case[:4], strict=False)}
    )
