"""The peers' interfaces: against the installed FlashAttention-4, and against the others' signatures."""

import ast
import inspect
import math
from importlib import metadata

import pytest
import torch

import warploom
from benchmarks import emulated_fa4
from tests import oracle
from tests.dropin.inputs import GRADIENT_BUDGET, OUT_BUDGET, assert_within, leaves, normal
from tests.tracing import assert_identical, ints
from warploom.compat import fa2, fa3, fa4, fbgemm, sglang, vllm
from warploom.core.problem import UNSPLIT

# As in FlashAttention 2.8.4, FlashAttention-3 and FBGEMM GenAI. None of them installs without a GPU.
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
FA2 = """dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None
    deterministic=False return_attn_probs=False"""
FA3 = """softmax_scale=None causal=False qv=None q_descale=None k_descale=None v_descale=None
    window_size=(-1,-1) attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None deterministic=False
    sm_margin=0 return_attn_probs=False"""
WINDOW = "window_size_left window_size_right"
FA2_PASS = f"dropout_p softmax_scale causal {WINDOW} softcap alibi_slopes"
BACKWARD, NO_WINDOW = "dout q k v out softmax_lse", "window_size_left=-1 window_size_right=-1"
PRIVATE = {
    fa2._flash_attn_forward: f"q k v {FA2_PASS} return_softmax",
    fa2._flash_attn_backward: f"{BACKWARD} dq dk dv {FA2_PASS} deterministic rng_state=None",
    fa2._flash_attn_varlen_forward: f"""q k v {LENGTHS} dropout_p softmax_scale causal {NO_WINDOW} softcap=0.0
        alibi_slopes=None return_softmax=False block_table=None leftpad_k=None seqused_k=None
        zero_tensors=False num_splits=0""",
    fa2._flash_attn_varlen_backward: f"""{BACKWARD} dq dk dv {LENGTHS} {FA2_PASS} deterministic rng_state=None
        zero_tensors=False""",
    fa3._flash_attn_backward: f"""{BACKWARD} cu_seqlens_q=None cu_seqlens_k=None sequed_q=None sequed_k=None
        max_seqlen_q=None max_seqlen_k=None dq=None dk=None dv=None softmax_scale=None is_causal=False
        {NO_WINDOW} softcap=0.0 deterministic=False sm_margin=0""",
}
SIGNATURES = {
    fa3._flash_attn_forward: f"""q k v k_new=None v_new=None qv=None out_=None cu_seqlens_q=None
        cu_seqlens_k=None cu_seqlens_k_new=None seqused_q=None seqused_k=None max_seqlen_q=None
        max_seqlen_k=None page_table=None kv_batch_idx=None leftpad_k=None rotary_cos=None rotary_sin=None
        seqlens_rotary=None q_descale=None k_descale=None v_descale=None softmax_scale=None causal=False
        {NO_WINDOW} attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=1
        pack_gqa=None sm_margin=0""",
    fa3.flash_attn_qkvpacked_func: """qkv softmax_scale=None causal=False q_descale=None k_descale=None
        v_descale=None window_size=(-1,-1) attention_chunk=0 softcap=0.0 deterministic=False num_heads_q=None
        sm_margin=0 return_attn_probs=False""",
    fa2.flash_attn_func: f"q k v {FA2}",
    fa2.flash_attn_kvpacked_func: f"q kv {FA2}",
    fa2.flash_attn_qkvpacked_func: f"qkv {FA2}",
    fa2.flash_attn_varlen_func: f"q k v {LENGTHS} {FA2} block_table=None",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {LENGTHS} {FA2}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {FA2}",
    fa2.flash_attn_with_kvcache: """q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None
        cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None
        causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0
        return_softmax_lse=False""",
    fa3.flash_attn_func: f"q k v {FA3}",
    fa3.flash_attn_varlen_func: f"q k v {LENGTHS} seqused_q=None seqused_k=None {FA3}",
    fa3.flash_attn_with_kvcache: """q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None
        cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None
        cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None q_descale=None k_descale=None
        v_descale=None softmax_scale=None causal=False window_size=(-1,-1) attention_chunk=0 softcap=0.0
        rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0
        return_softmax_lse=False""",
    fbgemm.cutlass_blackwell_fmha_func: """q k v softmax_scale=None causal=False cu_seqlens_q=None
        cu_seqlens_k=None max_seq_len_q=None max_seq_len_k=None seqlen_kv=None page_table=None seqlen_k=None
        window_size=(-1,-1) bottom_right=True deterministic=False""",
}
FA4_CALLS = [fa4.flash_attn_func, fa4.flash_attn_varlen_func]
FORKS = [vllm.flash_attn_varlen_func, sglang.flash_attn_varlen_func, sglang.flash_attn_with_kvcache]

Q, K, V = normal((2, 9, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8))
PACKED = [x.flatten(0, 1) for x in (Q, K, V)]
CU = ints(0, 5, 18), ints(0, 8, 12)


def name_of(function):
    return f"{function.__module__.split('.')[-1]}.{function.__name__}"


def signature(function):
    """A keyword-only parameter starts with a star."""
    return [
        "*" * (p.kind != p.POSITIONAL_OR_KEYWORD)
        + p.name
        + ("" if p.default is p.empty else f"={p.default!r}".replace(" ", ""))
        for p in inspect.signature(function).parameters.values()
    ]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("function", SIGNATURES | PRIVATE, ids=name_of)
def test_signature(function):
    assert signature(function) == (SIGNATURES | PRIVATE)[function].split()


def test_signatures_are_the_installed_fa4s():
    # Read, not imported: importing it patches the DSL.
    source = metadata.distribution("flash-attn-4").locate_file("flash_attn/cute/interface.py").read_text()
    found = {each.name: each.args for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)}
    for name in set(fa4.__all__) - {"TensorwiseScales"}:
        theirs = found[name]
        assert not any([theirs.posonlyargs, theirs.vararg, theirs.kwarg])
        names = [each.arg for each in theirs.args] + [f"*{each.arg}" for each in theirs.kwonlyargs]
        defaults = [f"={ast.unparse(each)}".replace(" ", "") for each in theirs.defaults + theirs.kw_defaults]
        defaults = [""] * (len(names) - len(defaults)) + defaults
        earlier = [f"*{x}_descale=None" for x in "qkv" if name == "_flash_attn_fwd"]
        assert signature(getattr(fa4, name)) == [*map(str.__add__, names, defaults), *earlier]


@pytest.mark.parametrize(
    "function",
    [*SIGNATURES, *PRIVATE, *FA4_CALLS, fa4._flash_attn_fwd, fa4._flash_attn_bwd, *FORKS],
    ids=name_of,
)
def test_no_option_is_ignored(function):
    """An object that is valid for nothing must be refused by name, whichever option it is given as."""
    is_packed = "varlen" in function.__name__ and function not in FA4_CALLS
    q, k, v = PACKED if is_packed else (Q, K, V)
    given = {"q": q, "k": k, "v": v, "k_cache": k, "v_cache": v, "cu_seqlens": CU[1], "max_seqlen": 8}
    given |= {"kv": torch.stack([k, v], -3), "qkv": torch.stack([k, k, v], -3)}
    given |= dict(zip(LENGTHS.split(), (*CU, 13, 8), strict=True))
    out, lse = oracle.attention(q, k, v, *CU * is_packed)
    given |= {"dout": out, "out": out, "softmax_lse": lse, "lse": lse, "dropout_p": 0.25, "softcap": 0.0}
    given |= dict.fromkeys(["dq", "dk", "dv", "softmax_scale", "alibi_slopes"]) | dict.fromkeys(
        WINDOW.split(), -1
    )
    given |= dict.fromkeys(["causal", "deterministic", "return_softmax"], False)
    required = {name: given[name] for name in signature(function) if "=" not in name}
    if "rng_state=None" in signature(function):
        required["rng_state"] = torch.zeros(2, dtype=torch.int64)
    if function is vllm.flash_attn_varlen_func:
        required["cu_seqlens_k"] = CU[1]
    function(**required)
    ours = {"seqlen_kv": "seqused_k", "max_seq_len_q": "max_seqlen_q", "max_seq_len_k": "max_seqlen_k"}
    ours |= {"sequed_q": "seqused_q", "sequed_k": "seqused_k", "dlse": "d_lse", "out_": "out"}
    ours |= {
        "k_new": "k",
        "v_new": "v",
        "kv_batch_idx": "cache_batch_idx",
        "seqlens_rotary": "rotary_seqlens",
    }
    ours |= {"leftpad_k": "(leftpad_k|cache_leftpad)"} | dict.fromkeys(WINDOW.split(), "window_size")
    shape_the_result = {"return_attn_probs", "return_softmax_lse", "return_lse"}
    operands = {*BACKWARD.split(), "lse"} if function in PRIVATE else required
    for name in set(inspect.signature(function).parameters) - {*operands, *shape_the_result}:
        pattern = rf"\b{ours.get(name, name)}\b"
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=pattern):
            function(**required | {name: object()})


def test_what_we_lack_names_itself():
    with pytest.raises(NotImplementedError, match="score_mod"):
        fa4.flash_attn_func(Q, K, V, score_mod=abs)


def test_fa2_by_position():
    slopes = torch.rand(4)
    arguments = 0.0, 0.3, True, (2, -5), 4.0, slopes, True, True
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (2, -1), "softcap": 4.0}
    kv = torch.stack([K, V], 2)
    for result, operands in (
        (fa2.flash_attn_func(Q, K, V, *arguments), (Q, K, V)),
        (fa2.flash_attn_kvpacked_func(Q, kv, *arguments), (Q, K, V)),
        (fa2.flash_attn_varlen_func(*PACKED, *CU, 13, 8, *arguments), (*PACKED, *CU)),
        (
            fa2.flash_attn_varlen_kvpacked_func(PACKED[0], kv.flatten(0, 1), *CU, 13, 8, *arguments),
            (*PACKED, *CU),
        ),
    ):
        out, lse = oracle.attention(*operands, alibi_slopes=slopes, **options)
        assert lse.isneginf().any()
        assert_same(result, (out, lse.nan_to_num(neginf=math.inf), Q.new_empty(0)))


@pytest.mark.parametrize("packed", [False, True])
def test_fa2_qkv_gradient_through_the_kernels(machine, packed):
    qkv, d_out = normal((2, 40, 3, 2, 64), (2, 40, 2, 64), dtype=torch.bfloat16)
    qkv, d_out, cu = (
        (qkv.flatten(0, 1), d_out.flatten(0, 1), ints(0, 13, 80)) if packed else (qkv, d_out, None)
    )
    (leaf,) = leaves(machine.put(qkv))
    with machine.running():
        if packed:
            out = fa2.flash_attn_varlen_qkvpacked_func(leaf, machine.put(cu), 67, 0.0, None, True)
        else:
            out = fa2.flash_attn_qkvpacked_func(leaf, 0.0, None, True)
        out.backward(machine.put(d_out))
    options = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "causal": True}
    assert_within(OUT_BUDGET, [out], oracle.attention(*qkv.unbind(-3), **options)[:1])
    assert_within(GRADIENT_BUDGET, leaf.grad.unbind(-3), oracle.gradients(*qkv.unbind(-3), d_out, **options))


def test_fa2_dropout():
    torch.manual_seed(0)
    out = fa2.flash_attn_func(Q, K, V, 0.25)
    torch.manual_seed(0)
    assert_identical(out, warploom.flash_attn_func(Q, K, V, dropout_p=0.25))
    assert not torch.allclose(out, fa2.flash_attn_func(Q, K, V))


def test_fa2_padding():
    mask = torch.arange(9) < ints(4, 7)[:, None]
    rows, indices, cu, longest, used = fa2.unpad_input(Q, mask, (torch.arange(9) == 7).expand(2, 9))
    assert (cu.tolist(), longest, used.tolist(), used.dtype) == ([0, 5, 13], 8, [4, 7], torch.int32)
    assert_identical(fa2.pad_input(rows, indices, 2, 9)[mask], Q[mask])


def test_fa2_names_a_badly_packed_tensor():
    with pytest.raises(ValueError, match=r"qkv must be \(batch, length, 3, heads, dim\)"):
        fa2.flash_attn_qkvpacked_func(torch.stack([K, V], 2))


def test_fa3_by_position():
    expected = oracle.attention(Q, K, V, softmax_scale=0.3, causal=True)
    assert_same(fa3.flash_attn_func(Q, K, V, 0.3, True), expected[0])
    assert_same(fa3.flash_attn_func(Q, K, V, 0.3, True, return_attn_probs=True), expected)
    used = {"seqused_q": ints(4, 9), "seqused_k": ints(8, 0)}
    result = fa3.flash_attn_varlen_func(*PACKED, *CU, 13, 8, *used.values(), 0.3, return_attn_probs=True)
    assert_same(result, oracle.attention(*PACKED, *CU, softmax_scale=0.3, **used))
    assert fa3.flash_attn_func(Q, K[:, :0], V[:, :0], return_attn_probs=True)[1].isposinf().all()


def test_fp8_scales():
    operands, scales = [x.to(torch.float8_e4m3fn) for x in (Q, K, V)], (torch.rand(3, 2, 2) + 0.5).unbind()
    expected, _ = oracle.attention(*operands, q_descale=scales[0], k_descale=scales[1], v_descale=scales[2])
    for out in (
        fa3.flash_attn_func(*operands, None, False, None, *scales),
        fa4.flash_attn_func(*operands, scales=fa4.TensorwiseScales(*scales))[0],
        fa4._flash_attn_fwd(*operands, q_descale=scales[0], k_descale=scales[1], v_descale=scales[2])[0],
    ):
        assert out.dtype == torch.bfloat16
        assert_within(OUT_BUDGET, [out], [expected])


@pytest.mark.parametrize("descale", [1.0, 3.0])
def test_fa3_reads_no_descale_beside_other_dtypes(descale):
    """As in FlashAttention-3. A meta tensor has no value that the host could read."""
    expected, _ = oracle.attention(Q, K, V)
    for device in "cpu", "meta":
        descales = {f"{name}_descale": torch.full((2, 2), descale, device=device) for name in "qkv"}
        assert_same(fa3.flash_attn_func(Q, K, V, **descales), expected)
        assert_same(fa3.flash_attn_with_kvcache(Q, K, V, **descales), expected)
        packed = fa3.flash_attn_varlen_func(*PACKED, *CU, 13, 8, **descales)
        assert_same(packed, oracle.attention(*PACKED, *CU)[0])


def test_fa4_refuses_scales_beside_other_dtypes_as_its_peer_does():
    with pytest.raises(TypeError, match="only FP8 takes a descale"):
        fa4.flash_attn_func(Q, K, V, scales=fa4.TensorwiseScales(k=torch.ones(2, 2)))


def test_fa4s_one_split_gives_a_paged_request_the_same_bits_in_any_batch():
    q, k, v = normal((8, 1, 1, 64), (64, 16, 1, 64), (64, 16, 1, 64), dtype=torch.bfloat16)
    table, used = torch.arange(64, dtype=torch.int32).repeat(8, 1), ints(1000, *[20] * 7)

    def first(batch, **options):
        lengths = {"page_table": table[:batch], "seqused_k": used[:batch]}
        with warploom.emulate("sm90", sm_count=4) as device:
            out, lse = fa4.flash_attn_varlen_func(q[:batch], k, v, return_lse=True, **lengths, **options)
        return out[0], lse[0], len(device.launches)

    alone, among_others = first(1), first(8)
    assert_identical(alone[0], among_others[0])
    assert_identical(alone[1], among_others[1])
    assert first(1, num_splits=0)[2] == alone[2] + 1  # the kernel that merges the splits


@pytest.mark.parametrize("function", [fa3.flash_attn_func, *FA4_CALLS], ids=name_of)
@pytest.mark.parametrize(("dtype", "splits"), [(torch.float8_e4m3fn, 1), (torch.bfloat16, UNSPLIT)])
def test_one_split_binds_an_fp8_call_and_leaves_training_its_kernel(function, dtype, splits, monkeypatch):
    routed = []
    monkeypatch.setattr("warploom.interface.dispatch.route", lambda problem, **_: routed.append(problem))
    function(*(x.to(dtype) for x in (Q, K, V)), num_splits=1)
    assert [problem.splits for problem in routed] == [splits]


def test_fa4_returns_a_pair():
    options = {"causal": True, "learnable_sink": torch.randn(4).double(), "softcap": 4.0}
    expected = oracle.attention(Q, K, V, window_size=(2, 0), **options)
    assert_same(fa4.flash_attn_func(Q, K, V, window_size=(2, -7), **options), (expected[0], None))
    assert_same(fa4.flash_attn_func(*leaves(Q, K, V), window_size=(2, None), **options), expected)
    result = fa4.flash_attn_varlen_func(*PACKED, None, *CU, causal=True, return_lse=True)
    assert_same(result, oracle.attention(*PACKED, *CU, causal=True))


@pytest.mark.parametrize("peer", [fa3, fa4], ids=["fa3", "fa4"])
def test_combine(peer):
    parts = [oracle.attention(Q, K[:, keys], V[:, keys]) for keys in (slice(2), slice(2, 6), slice(0))]
    outs, lses = (torch.stack(each).float() for each in zip(*parts, strict=True))
    buffer = torch.empty(Q.shape, dtype=torch.bfloat16)
    out, lse = peer.flash_attn_combine(outs, lses.mT, buffer, torch.bfloat16)
    assert out is buffer
    assert_within(OUT_BUDGET, [out, lse.mT], oracle.attention(Q, K, V))


def test_fbgemm_by_position():
    attend, used = fbgemm.cutlass_blackwell_fmha_func, ints(3, 4)
    options = {"softmax_scale": 0.3, "causal": True, "seqused_k": used, "window_size": (2, -1)}
    out = attend(*PACKED, 0.3, True, *CU, 13, 8, used, None, None, (2, -1), False)
    assert_same(out, oracle.attention(*PACKED, *CU, bottom_right=False, **options)[0])
    out = attend(Q[:, :1], K, V, 0.3, True, seqlen_kv=used, window_size=(2, -1))
    assert_same(out, oracle.attention(Q[:, :1], K, V, **options)[0])


@pytest.mark.parametrize(("peer", "results"), [(fa2, 2), (fa3, 4)], ids=["fa2", "fa3"])
def test_a_cache_is_appended_to_in_place(peer, results):
    k_cache, v_cache = torch.full((2, 3, 8, 2, 8), math.nan, dtype=torch.float64)
    attend, options = peer.flash_attn_with_kvcache, {"cache_batch_idx": ints(2, 0), "causal": True}
    attend(Q[:, :4], k_cache, v_cache, K[:, :4], V[:, :4], cache_seqlens=0, **options)
    step = Q[:, 4:6], k_cache, v_cache, K[:, 4:], V[:, 4:]
    result = attend(*step, cache_seqlens=ints(4, 4), return_softmax_lse=True, **options)
    assert len(result) == results
    assert_same(result[:2], oracle.attention(Q[:, 4:6], K, V, causal=True))
    assert_identical(v_cache[[2, 0], :6], V)
    assert v_cache[1].isnan().all()
    with pytest.raises(ValueError, match="no room for k"):
        attend(*step, cache_seqlens=7, **options)


@pytest.mark.wide
def test_fa4_results_are_those_of_its_own_kernels(arch):
    dense = dict(
        zip(("q", "k", "v", "d_out"), normal(*[(1, 200, 2, 64)] * 4, dtype=torch.bfloat16), strict=True)
    )
    packed = {name: x[0] for name, x in dense.items()}
    packed |= {"cu_seqlens_q": ints(0, 70, 200), "cu_seqlens_k": ints(0, 50, 200)}  # 20 rows see no key
    cases = [{**dense, "causal": True}, {**packed, "max_seqlen_q": 130, "max_seqlen_k": 150, "causal": True}]
    for function, case, theirs in zip(FA4_CALLS, cases, emulated_fa4.call(arch, cases), strict=True):
        inputs, d_out = leaves(*map(case.pop, "qkv")), case.pop("d_out")
        with warploom.emulate(arch) as device:
            out, lse = function(*inputs, return_lse=True, **case)
            gradients = torch.autograd.grad(out, inputs, d_out)
        assert device.launches
        assert (out.dtype, lse.dtype) == (theirs["out"].dtype, theirs["lse"].dtype)
        torch.testing.assert_close(lse, theirs["lse"], rtol=0, atol=1e-4)
        assert_within(OUT_BUDGET, [out], [theirs["out"]])
        assert_within(GRADIENT_BUDGET, gradients, theirs["gradients"])
