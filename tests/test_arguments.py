"""A bad argument to an attention call is an error that names it."""

import inspect

import pytest
import torch

import warploom
from tests.tracing import ints

Q, K = torch.zeros(2, 5, 4, 16).bfloat16(), torch.zeros(2, 7, 2, 16).bfloat16()
LSE = torch.zeros(2, 4, 5)
DENSE = {"q": Q, "k": K, "v": K}
PACKED = {"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 3, 7)}
BACKWARD = {**DENSE, "d_out": Q, "out": Q, "lse": LSE}
CALLS = {
    warploom.flash_attn_func: DENSE,
    warploom.flash_attn_varlen_func: PACKED,
    warploom.explain: DENSE,
    warploom.flash_attn_forward: DENSE,
    warploom.flash_attn_backward: BACKWARD,
}


def refused(*cases):
    return pytest.mark.parametrize(("change", "error", "message"), cases, ids=[case[2] for case in cases])


@refused(
    ({"q": Q.tolist()}, TypeError, "q must be a torch.Tensor"),
    ({"q": Q[0]}, ValueError, "q must be .batch, length, heads, dim."),
    ({"k": K.half()}, TypeError, "k is torch.float16, but q is torch.bfloat16"),
    ({"v": K.float()}, TypeError, "v is torch.float32"),
    ({"q": Q.int(), "k": K.int(), "v": K.int()}, TypeError, "q must be bfloat16"),
    ({"k": K.to("meta")}, ValueError, "k is on meta, but q is on cpu"),
    ({"k": K.to_sparse()}, TypeError, "k must be an ordinary strided tensor"),
    ({"v": K[:, :6]}, ValueError, "only their dims may differ"),
    ({"k": K[..., :8]}, ValueError, "k has head dim 8, but q has 16"),
    ({"q": Q[:, :, :3]}, ValueError, "q has 3 heads"),
    ({"q": Q[:1]}, ValueError, "q has a batch of 1, but k has a batch of 2"),
    ({"softmax_scale": torch.nan}, ValueError, "softmax_scale must be finite"),
    ({"softmax_scale": "1"}, TypeError, "softmax_scale must be a Python number"),
    ({"softmax_scale": torch.ones(2)}, TypeError, "softmax_scale must be one real number"),
    ({"softmax_scale": torch.tensor(torch.inf)}, ValueError, "softmax_scale must be finite, not inf"),
    ({"softmax_scale": torch.ones((), device="meta")}, ValueError, "softmax_scale is on meta"),
    ({"softmax_scale": torch.ones(1, requires_grad=True)}, ValueError, "softmax_scale requires a gradient"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ({"causal": "yes"}, TypeError, "causal must be True or False"),
    ({"deterministic": None}, TypeError, "deterministic must be True or False"),
    ({"window_size": 5}, TypeError, "window_size must be .left, right."),
    ({"window_size": (-2, 0)}, ValueError, "a side is at least 0"),
    ({"alibi_slopes": torch.zeros(2)}, ValueError, "alibi_slopes must have shape"),
    ({"alibi_slopes": torch.zeros(4, requires_grad=True)}, ValueError, "the slopes get none"),
    ({"learnable_sink": ints(0, 0, 0, 0)}, TypeError, "learnable_sink must be a floating-point"),
    ({"out": Q.half()}, TypeError, "out must be torch.bfloat16"),
    ({"out": Q[:, :4]}, ValueError, "out must have shape"),
    ({"out": Q[:1].expand_as(Q)}, ValueError, "out is an expanded view"),
    ({"out": Q.clone(), "q": Q.clone().requires_grad_()}, ValueError, "does not work with autograd"),
)
def test_the_dense_call(change, error, message):
    with pytest.raises(error, match=message):
        warploom.flash_attn_func(**DENSE | change)


@refused(
    ({"cu_seqlens_q": ints(0, 2, 5).long()}, TypeError, "cu_seqlens_q must be torch.int32"),
    ({"cu_seqlens_k": ints(0, 3, 7).to("meta")}, ValueError, "cu_seqlens_k is on meta"),
    ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
    ({"cu_seqlens_q": ints(0, 2, 5)[None]}, ValueError, "cu_seqlens_q must have one dimension"),
    ({"cu_seqlens_q": ints()}, ValueError, "cu_seqlens_q is empty"),
    ({"cu_seqlens_k": ints(0, 7)}, ValueError, "cu_seqlens_k has a batch of 1"),
    ({"seqused_k": ints(1)}, ValueError, "seqused_k has 1 entries for a batch of 2"),
    ({"q": Q}, ValueError, "q must be .tokens, heads, dim."),
    ({"max_seqlen_q": 0.125}, TypeError, "max_seqlen_q must be an int"),
)
def test_the_varlen_call(change, error, message):
    with pytest.raises(error, match=message):
        warploom.flash_attn_varlen_func(**PACKED | change)


@refused(
    ({"cu_seqlens_q": ints(0, 5, 10)}, ValueError, r"cu_seqlens_q\[2\] is 10, outside the 5 tokens"),
    ({"cu_seqlens_q": ints(-1, 2, 5)}, ValueError, r"cu_seqlens_q\[0\] is -1"),
    ({"cu_seqlens_k": ints(0, 6, 3)}, ValueError, r"cu_seqlens_k\[2\] is 3, less than the 6"),
    ({"seqused_k": ints(3, 5)}, ValueError, r"seqused_k\[1\] is 5, but that sequence has 4 rows"),
)
def test_the_opt_in_check_names_a_bad_length(change, error, message, monkeypatch):
    assert warploom.flash_attn_varlen_func(**PACKED | change).isfinite().all()
    monkeypatch.setenv("WARPLOOM_CHECK_LENGTHS", "1")
    with pytest.raises(error, match=message):
        warploom.flash_attn_varlen_func(**PACKED | change)


@refused(
    ({"lse": LSE.transpose(1, 2)}, ValueError, "lse must have shape"),
    ({"d_lse": LSE[0]}, ValueError, "d_lse must have shape"),
    ({"d_out": Q.int()}, TypeError, "d_out must be"),
    ({"out": Q[:1]}, ValueError, "out must have shape"),
    ({"dq": Q.float()}, TypeError, "dq must be torch.bfloat16"),
    ({"dv": K[:1].expand_as(K)}, ValueError, "dv is an expanded view"),
)
def test_the_backward_pass(change, error, message):
    with pytest.raises(error, match=message):
        warploom.flash_attn_backward(**BACKWARD | change)


def test_the_forward_pass_wants_its_lse_in_fp32():
    with pytest.raises(TypeError, match=r"lse must be torch\.float32"):
        warploom.flash_attn_forward(**DENSE, lse=LSE.bfloat16())


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_a_misspelt_option_names_the_public_function(call):
    with pytest.raises(TypeError, match=rf"^{call.__name__}\(\) got an unexpected keyword argument 'casual'"):
        call(**CALLS[call], casual=True)


def test_the_varlen_call_has_every_option_of_the_dense_one():
    dense, varlen = (inspect.signature(call).parameters for call in list(CALLS)[:2])
    assert {name: varlen.get(name) for name in dense} == dict(dense)
    assert all(option.kind is option.KEYWORD_ONLY for option in list(dense.values())[3:])


def test_emulate_refuses_an_unknown_architecture():
    with pytest.raises(ValueError, match=r"arch must be one of .*'sm90'"), warploom.emulate("sm80"):
        pass
