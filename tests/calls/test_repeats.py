"""A call that is remembered must behave as if it were not."""

import inspect

import pytest
import torch

import warploom
from tests import oracle
from tests.dropin.inputs import normal
from tests.tracing import ints

Q, K, V = normal((1, 5, 2, 8), (1, 7, 1, 8), (1, 7, 1, 8))
FIRST = {"softmax_scale": 1.0, "causal": True, "window_size": (1, 0)}
PACKED = {"q": Q[0], "k": K[0], "v": V[0], "cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 4, 7)}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"softmax_scale": 0.3},
        {"causal": False, "window_size": (1, 2)},
        {"bottom_right": False},
        {"softcap": 2.0},
    ],
)
def test_other_values_and_options_count(change):
    warploom.flash_attn_func(Q, K, V, **FIRST)
    operands, options = (-Q, K, 2 * V), FIRST | change
    torch.testing.assert_close(
        warploom.flash_attn_func(*operands, **options), oracle.attention(*operands, **options)[0]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"softmax_scale": True}, "softmax_scale must be"),
        ({"window_size": (1.0, 0)}, "window_size must be"),
        ({"k": K.to("meta")}, "k is on meta"),
        ({"v": V.to_sparse()}, "v must be an ordinary"),
        ({"v": V.float()}, "v is torch.float32"),
        ({"sm_margin": False}, "sm_margin must be an int"),
    ],
)
def test_a_bad_argument_that_equals_a_good_one_is_still_named(change, message):
    warploom.flash_attn_func(Q, K, V, **FIRST)
    with pytest.raises((TypeError, ValueError), match=message):
        warploom.flash_attn_func(**{"q": Q, "k": K, "v": V} | FIRST | change)


@pytest.mark.parametrize(
    "change",
    [
        {"cu_seqlens_q": ints(0, 4, 5), "cu_seqlens_k": ints(0, 1, 7)},
        {"cu_seqlens_q": ints(0, 1, 2, 5), "cu_seqlens_k": ints(0, 1, 3, 7)},
        {"cu_seqlens_k": ints(0, 9, 2, 9, 7)[::2]},
        {"seqused_k": ints(3, 1)},
    ],
)
def test_other_lengths_count(change):
    warploom.flash_attn_varlen_func(**PACKED, **FIRST)
    call = PACKED | FIRST | change
    torch.testing.assert_close(warploom.flash_attn_varlen_func(**call), oracle.attention(**call)[0])


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (ints(0, 4, 7).long(), "cu_seqlens_k must be torch.int32"),
        (ints(0, 4, 7).to("meta"), "cu_seqlens_k is on meta"),
        ([0, 4, 7], "cu_seqlens_k must be a"),
        (None, "k must be"),
        (ints(0, 4, 8), r"cu_seqlens_k\[2\] is 8"),
    ],
)
def test_bad_offsets_are_still_named(offsets, message, monkeypatch):
    warploom.flash_attn_varlen_func(**PACKED)
    if "is 8" in message:
        monkeypatch.setenv("WARPLOOM_CHECK_LENGTHS", "1")
    with pytest.raises((TypeError, ValueError), match=message):
        warploom.flash_attn_varlen_func(**PACKED | {"cu_seqlens_k": offsets})


@pytest.mark.parametrize(
    ("attend", "call"),
    [(warploom.flash_attn_func, {"q": Q, "k": K, "v": V}), (warploom.flash_attn_varlen_func, PACKED)],
    ids=["dense", "packed"],
)
def test_no_argument_is_lost(attend, call):
    """So a new option cannot be left out of `is_plain`."""
    attend(**call)
    for name in inspect.signature(attend).parameters:
        with pytest.raises((TypeError, ValueError)):
            attend(**call | {name: object()})
