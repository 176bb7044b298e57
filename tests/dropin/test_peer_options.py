"""What the peers have and warploom's own calls do not, on the reference path in float64."""

import math

import pytest
import torch

import warploom
from tests import oracle
from tests.dropin.inputs import leaves, normal
from tests.dropin.test_compat import CU, PACKED, K, Q, V, assert_same
from tests.masks.cases import SEED, dropout_factors
from tests.serving.caches import scatter
from tests.tracing import assert_identical, capture, ints
from warploom.compat import _fa2_extension, _rotary, fa2, fa3, fa4, sglang, vllm

LENGTHS = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), CU, strict=True))


def in_chunks(len_q, len_k, size):
    return (torch.arange(len_k - len_q, len_k) // size)[:, None] == torch.arange(len_k) // size


def each_sequence(q, k, v, mask_of, **options):
    """`out` for lists of (rows, heads, dim), with the mask `mask_of(index, len_q, len_k)`."""
    operands = enumerate(zip(q, k, v, strict=True))
    calls = (([x[None] for x in own], mask_of(index, len(own[0]), len(own[1]))) for index, own in operands)
    return torch.cat([oracle.attention(*own, mask=mask[None], **options)[0][0] for own, mask in calls])


def unpacked():
    return [x.split(cu.diff().tolist()) for x, cu in zip(PACKED, (*CU, CU[1]), strict=True)]


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (1, 1)}], ids=str)
def test_attention_chunk(options):
    mask, operands = in_chunks(9, 6, 4)[None], leaves(Q, K, V)
    out = fa3.flash_attn_func(*operands, attention_chunk=4, **options)
    assert_same(out, oracle.attention(Q, K, V, mask=mask, **options)[0])
    assert_same(torch.autograd.grad(out, operands, Q), oracle.gradients(Q, K, V, Q, mask=mask, **options))
    out = fa3.flash_attn_varlen_func(*PACKED, *CU, 13, 8, attention_chunk=3, **options)
    assert_same(out, each_sequence(*unpacked(), lambda _, *sides: in_chunks(*sides, 3), **options))


@pytest.mark.parametrize("pad", [0, 1])
def test_attention_chunk_counts_the_rows_that_a_cache_call_appends(pad):
    caches, before = [x.clone() for x in (K, V)], ints(4, 2)
    new = [torch.stack([x[0, 4:6], x[1, 2:4]]) for x in (K, V)]
    options = {"cache_seqlens": before, "cache_leftpad": ints(pad, pad) if pad else None, "causal": True}
    out = fa3.flash_attn_with_kvcache(Q[:, :2], *caches, *new, attention_chunk=3, **options)
    keys = ([x[0, pad:6], x[1, pad:4]] for x in (K, V))
    expected = each_sequence(Q[:, :2], *keys, lambda _, *sides: in_chunks(*sides, 3), causal=True)
    assert_same(out.flatten(0, 1), expected)


@pytest.mark.wide
def test_chunks_compile_to_one_graph():
    def function(*operands):
        return fa3.flash_attn_varlen_func(*operands, 13, 8, causal=True, attention_chunk=3)

    assert_identical(capture(function, None, "aot_eager")(*PACKED, *CU), function(*PACKED, *CU))


def test_hints_change_no_bit():
    used = ints(6, 3)
    token = fa3.get_scheduler_metadata(2, 9, 6, 4, 2, 8, used)
    hints = {"scheduler_metadata": token, "pack_gqa": True, "sm_margin": 8, "cu_seqlens_k_new": ints(0, 0, 0)}
    plain = fa3.flash_attn_with_kvcache(Q, K, V, cache_seqlens=used)
    assert_identical(fa3.flash_attn_with_kvcache(Q, K, V, cache_seqlens=used, **hints), plain)
    token = fa4.get_scheduler_metadata(9, 6, 4, 2, 8, 1, seqused_k=used)
    hints = {"scheduler_metadata": token, "pack_gqa": True, "min_seqlen_k": 3, "seqlen_k_per_split": 128}
    assert_identical(fa4.flash_attn_varlen_func(Q, K, V, seqused_k=used, **hints)[0], plain)


def test_fa3s_packed_forms():
    expected = oracle.attention(Q[:, :6], K, V, causal=True)[0]
    side_by_side = torch.cat([Q[:, :6], K, V], 2)
    assert_same(fa3.flash_attn_qkvpacked_func(side_by_side, None, True, num_heads_q=4), expected)
    assert_same(fa3.flash_attn_qkvpacked_func(torch.stack([V, K, V], 2)), oracle.attention(V, K, V)[0])
    with pytest.raises(ValueError, match="num_heads_q is 5"):
        fa3.flash_attn_qkvpacked_func(side_by_side, num_heads_q=5)


def test_the_weights_of_return_attn_probs_give_the_output():
    out, lse, signed = fa2.flash_attn_func(Q, K, V, 0.25, window_size=(4, 3), return_attn_probs=True)
    assert signed.shape == (2, 4, 128, 128)
    assert (signed < 0).any()
    assert not signed[:, :, 9:].any() | signed[..., 6:].any()
    weights = signed[:, :, :9, :6].relu() / signed[:, :, :9].abs().sum(-1, keepdim=True) / 0.75
    assert_same(out, torch.einsum("bhij,bjhd->bihd", weights, V.repeat_interleave(2, 2)))
    assert_same(lse, oracle.attention(Q, K, V, window_size=(4, 3))[1])


def test_fa2s_passes_carry_the_seed_and_the_lse_of_keyless_rows():
    common = *CU, 13, 8, 0.25, 0.3, True, -1, -1, 0.0, None
    options = {"factors": dropout_factors(0.25, 4), "softmax_scale": 0.3, "causal": True, **LENGTHS}
    torch.manual_seed(SEED)
    out, lse, _, seed = fa2._flash_attn_varlen_forward(*PACKED, *common)
    assert_same(out, oracle.attention(*PACKED, **options)[0])
    assert lse.isposinf().any()
    buffers, expected = tuple(map(torch.empty_like, PACKED)), oracle.gradients(*PACKED, PACKED[0], **options)
    given = PACKED[0], *PACKED, out, lse
    fa2._flash_attn_varlen_backward(*given, *buffers, *common, False, seed)
    assert_same(buffers, expected)
    rest = *CU, None, 13, 8, 0.25, 0.3, False, True, -1, -1, 0.0, False, None, seed
    assert_same(tuple(_fa2_extension.varlen_bwd(*given, None, None, None, *rest)[:3]), expected)
    with pytest.raises(TypeError, match="rng_state"):
        fa2._flash_attn_varlen_backward(*given, *buffers, *common, False)


def test_fa2s_leftpad_k():
    out = fa2._flash_attn_varlen_forward(*PACKED, *CU, 13, 8, 0.0, None, True, leftpad_k=ints(3, 1))[0]
    q, *keys = unpacked()
    keys = ([x[0][3:], x[1][1:]] for x in keys)
    assert_same(out, each_sequence(q, *keys, lambda _, *sides: oracle.visible(*sides), causal=True))


def test_fa4s_passes():
    sink, d_lse = normal((4,), (2, 4, 9))
    options = {"causal": True, "softcap": 4.0, "learnable_sink": sink}
    buffers = {"out": torch.empty_like(Q), "lse": torch.empty_like(d_lse)}
    out, lse, *_ = fa4._flash_attn_fwd(Q, K, V, window_size_left=2, **buffers, **options)
    assert_same(tuple(buffers.values()), oracle.attention(Q, K, V, window_size=(2, 0), **options))
    gradients = fa4._flash_attn_bwd(Q, K, V, out, Q, lse, window_size_left=2, dlse=d_lse, **options)
    assert_same(gradients, oracle.gradients(Q, K, V, Q, d_lse, window_size=(2, 0), **options))


def test_fa4s_combine_leaves_out_unused_rows():
    parts = [oracle.attention(Q, K[:, keys], V[:, keys]) for keys in (slice(2), slice(2, 6))]
    outs, lses = (torch.stack(each).float() for each in zip(*parts, strict=True))
    outs[:, 1, 4:], lses[:, 1, :, 4:] = math.nan, math.nan
    out, lse = torch.empty(Q.shape), torch.empty(2, 9, 4)
    fa4._flash_attn_fwd_combine(outs, lses.mT, out, lse, seqused=ints(9, 4))
    expected = oracle.attention(Q, K, V, seqused_q=ints(9, 4))
    torch.testing.assert_close((out, lse.mT), tuple(x.float() for x in expected))


def test_inputs_may_require_a_gradient_where_there_is_no_backward():
    (q,), (k, v, table) = leaves(Q), scatter(K, V, [6, 6], 2)
    out, _ = fa4.flash_attn_varlen_func(q, k, v, page_table=table, seqused_k=ints(6, 6))
    assert_same(out, oracle.attention(Q, K, V)[0])
    with pytest.raises(NotImplementedError, match="page_table has no backward"):
        out.sum().backward()
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache has no backward"):
        fa2.flash_attn_with_kvcache(q, K, V).sum().backward()


QV, LATENT = normal((2, 9, 4, 16), (2, 6, 2, 16), seed=1)
LISTS = torch.rand(2, 9, 6, generator=torch.Generator().manual_seed(0)).argsort()[..., :4].int() - 1
LISTED = (LISTS[..., None] == torch.arange(6)).any(2)[:, None]


def absorbed(q, k, v, qv, **options):
    return oracle.attention(torch.cat([q, qv], -1), torch.cat([k, v], -1), v, **options)


def test_qv():
    out, lse = absorbed(Q, K, LATENT, QV, causal=True)
    assert_same(fa3.flash_attn_func(Q, K, LATENT, None, True, QV, return_attn_probs=True), (out, lse))
    assert_same(fa3.flash_attn_with_kvcache(Q, K, LATENT, qv=QV, causal=True), out)
    assert_same(fa4.flash_attn_func(Q, K, LATENT, QV, causal=True, return_lse=True), (out, lse.mT))
    alone = oracle.attention(QV, LATENT, LATENT)[0]
    assert_same(fa4.flash_attn_func(None, None, LATENT, QV)[0], alone)
    assert_same(sglang.flash_attn_with_kvcache(None, None, LATENT, qv=QV, only_qv=True), alone)


def test_fa4s_sparse_latent_attention_has_a_backward():
    operands = leaves(Q, K, LATENT, QV)
    expected = absorbed(*operands, mask=LISTED, causal=True)[0]
    gradients = torch.autograd.grad(expected, operands, QV)
    out, lse = fa4.flash_attn_func(*operands, LISTS, causal=True)
    assert_same(out, expected)
    assert_same(torch.autograd.grad(out, operands, QV), gradients)
    given = Q, K, LATENT, QV, out.detach(), QV, lse.detach(), None, None, LISTS
    assert_same(fa4._flash_attn_bwd_sparse_mla(*given, causal=True)[:4], gradients)


def test_vllms_lists_point_into_one_flat_cache():
    """Every sequence starts at row 0 and has all the rows. Past its valid length, a list holds anything."""
    lists, valid = LISTS.flatten(0, 1), torch.arange(18).int() % 5
    given = {"q_v": QV.flatten(0, 1), "gather_kv_indices": lists, "gather_kv_valid_length": valid}
    out = vllm.flash_attn_varlen_func(
        PACKED[0], K[0], LATENT[0], 13, CU[0], 6, ints(0, 0, 0), ints(6, 6), fa_version=4, **given
    )
    mask = ((lists[..., None] == torch.arange(6)) & (torch.arange(4) < valid[:, None])[..., None]).any(1)
    whole = PACKED[0][None], K[:1], LATENT[:1], given["q_v"][None]
    assert_same(out, absorbed(*whole, mask=mask[None], softmax_scale=8**-0.5)[0][0])


def test_vllms_dynamic_causal():
    out = vllm.flash_attn_varlen_func(*PACKED, 13, CU[0], 8, CU[1], causal=True, dynamic_causal=ints(1, 0))
    assert_same(out, each_sequence(*unpacked(), lambda index, *sides: oracle.visible(*sides, index == 0)))


def test_vllms_shards_merge_into_causal_attention():
    q, cu, totals, parts = Q[:, :3].flatten(0, 1), ints(0, 3, 6), ints(6, 5), []
    for rank, used in enumerate([ints(3, 3), ints(3, 2)]):
        k, v, table = scatter(K[:, rank::2], V[:, rank::2], used.tolist(), 2)
        options = {"cp_world_size": 2, "cp_rank": rank, "cp_tot_seqused_k": totals, "block_table": table}
        options |= {"causal": True, "return_softmax_lse": True, "fa_version": 3}
        parts.append(vllm.flash_attn_varlen_func(q, k, v, 3, cu, 3, None, used, **options))
    merged = warploom.merge_attention(*zip(*parts, strict=True))
    assert_same(merged, oracle.attention(q, K, V, cu, seqused_k=totals, causal=True))


def test_the_rest_of_bert_padding():
    lengths = torch.zeros(2, 9, dtype=torch.int32)
    lengths[0, :2], lengths[1, 0] = ints(2, 5), 4
    rows, indices, cu, longest = fa2.unpad_input_for_concatenated_sequences(Q, lengths)
    assert (cu.tolist(), cu.dtype, longest) == ([0, 2, 7, 11], torch.int32, 5)
    assert_identical(rows, torch.cat([Q[0, :7], Q[1, :4]]))
    (flat,), kept = leaves(PACKED[0]), torch.isin(torch.arange(18), indices)[:, None, None]
    chosen, residual = fa2.index_first_axis_residual(flat, indices)
    assert_identical((chosen, fa2.index_first_axis(flat, indices)), (rows, rows))
    assert_identical(fa2.index_put_first_axis(rows, indices, 18), flat * kept)
    assert_identical(
        torch.autograd.grad(chosen.sum() + residual.sum(), flat)[0], torch.ones_like(flat) + kept
    )
    with pytest.raises(ValueError, match="attention_mask_in_length must be integers"):
        fa2.unpad_input_for_concatenated_sequences(Q, lengths[:, :3])


@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rotary_emb(interleaved):
    (angles,), offsets = normal((20, 3)), ints(2, 7)
    real, imaginary = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(3), slice(3, 6))
    turns = torch.exp(1j * angles)[offsets[:, None] + torch.arange(9), None]
    turned, expected = torch.complex(Q[..., real], Q[..., imaginary]) * turns, Q.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    tables, own = (angles.cos(), angles.sin(), interleaved), PACKED[0].clone()
    assert_same(_rotary.apply_rotary_emb(Q, *tables, False, offsets), expected)
    _rotary.apply_rotary_emb(own, *tables, True, offsets, ints(0, 9, 18), 9)
    assert_same(own, expected.flatten(0, 1))
    with pytest.raises(ValueError, match="cos has 20 positions"):
        _rotary.apply_rotary_emb(Q, *tables, False, 12)


def fa2s_passes(q, k, v):
    common, buffers = (0.25, 0.3, True, -1, -1, 0.0, None), [torch.empty_like(x) for x in (q, k, v)]
    out, lse, _, seed = fa2._wrapped_flash_attn_forward(q, k, v, *common, False)
    fa2._wrapped_flash_attn_backward(q, q, k, v, out, lse, *buffers, *common, False, seed)
    return out, *buffers


def fa3s_passes(q, k, v):
    buffers = dict(zip(("dq", "dk", "dv"), map(torch.empty_like, (q, k, v)), strict=True))
    out, lse, *_ = fa3._flash_attn_forward(q, k, v, causal=True)
    fa3._flash_attn_backward(q, q, k, v, out, lse, is_causal=True, **buffers)
    return out, *buffers.values()


def fa4s_passes(q, k, v):
    out, lse, *_ = fa4._flash_attn_fwd(q, k, v, causal=True, return_lse=True)
    return out, *fa4._flash_attn_bwd(q, k, v, out, q, lse, causal=True)


def vllms_call(q, k, v):
    return vllm.flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in (q, k, v)), 13, CU[0], 8, CU[1], causal=True
    )


@pytest.mark.wide
@pytest.mark.parametrize("function", [fa2s_passes, fa3s_passes, fa4s_passes, vllms_call])
def test_the_private_calls_compile_to_one_graph(function):
    results = []
    for each in function, capture(function, None, "aot_eager"):
        torch.manual_seed(0)
        results.append(each(Q, K, V))
    assert_identical(*results)
