"""Calls shaped as those of TransformerEngine, Megatron, vLLM and SGLang, which need a GPU themselves."""

import inspect
from contextlib import nullcontext
from importlib import import_module, metadata

import pytest
import torch
from packaging.version import Version

import warploom
from tests import oracle
from tests.dropin.inputs import GRADIENT_BUDGET, OUT_BUDGET, assert_within, normal
from tests.kernels.machine import Machine
from tests.serving.caches import FP8, Step
from tests.tracing import assert_identical, ints
from warploom import compat
from warploom.compat import sglang, vllm

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def installed(own_imports):
    compat.install("fa2", "fa3", "fa4")


@pytest.fixture(params=["reference", pytest.param("sm90", marks=pytest.mark.wide)])
def place(request):
    """Under the emulator, every call must reach a kernel."""
    with nullcontext() if request.param == "reference" else Machine(request.param).running():
        yield


def test_transformer_engine_finds_all_three():
    assert Version("2.1.1") <= Version(metadata.version("flash-attn")) < Version("2.8.5")
    assert Version(metadata.version("flash-attn-3")) >= Version("3.0.0")
    assert Version(metadata.version("flash-attn-4")) >= Version("4.0.0b20")  # Megatron's bound
    assert callable(import_module("flash_attn_2_cuda").varlen_bwd)
    check = import_module("flash_attn.cute.interface")._validate_head_dims
    check(192, 128, 10, 8)
    with pytest.raises(AssertionError, match="head dims"):
        check(1024, 1024, 10, 8)


def fa2_passes(lengths):
    module = import_module("flash_attn.flash_attn_interface")
    stem = "_flash_attn_varlen" if lengths else "_flash_attn"
    options = {"softmax_scale": 0.125, "dropout_p": 0.0, "alibi_slopes": None, "softcap": 0.0}
    options |= {"window_size_left": -1, "window_size_right": -1}

    def forward(*operands, causal):
        more = {"return_softmax": False, "causal": causal} | ({"block_table": None} if lengths else {})
        return getattr(module, f"{stem}_forward")(*operands, *lengths, **options, **more)

    def backward(*operands, buffers, causal, state):
        more = {"deterministic": False, "rng_state": state, "causal": causal}
        getattr(module, f"{stem}_backward")(*operands, *buffers, *lengths, **options, **more)

    return forward, backward


def fa3_passes(lengths):
    module, (cu_q, cu_k, *longest) = import_module("flash_attn_interface"), lengths or (None, None, 24, 24)
    options = {"softmax_scale": 0.125, "window_size_left": -1, "window_size_right": -1}

    def forward(*operands, causal):
        by_position = *[None] * 4, cu_q, cu_k, *[None] * 3, *longest, *[None] * 9
        return module._flash_attn_forward(*operands, *by_position, causal=causal, **options)

    def backward(*operands, buffers, causal, state):
        by_position = cu_q, cu_k, None, None, *longest, *buffers
        module._flash_attn_backward(*operands, *by_position, is_causal=causal, deterministic=False, **options)

    return forward, backward


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize("passes", [fa2_passes, fa3_passes])
@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_transformer_engines_context_parallelism(passes, layout):
    """The second of two ranks: all of the first one's keys, and its own under the causal mask."""
    q, d_out, k, v = normal(*[(2, 24, 2, 64)] * 2, *[(2, 48, 2, 64)] * 2, dtype=BF16)
    cu, laid_out = ints(0, 24, 48), (lambda x: x.flatten(0, 1)) if layout == "thd" else (lambda x: x)
    forward, backward = passes((cu, cu, 24, 24) if layout == "thd" else ())
    steps = [[laid_out(x) for x in (q, *own)] for own in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    parts = [forward(*operands, causal=step == 1) for step, operands in enumerate(steps)]
    out, lse = warploom.merge_attention([each[0] for each in parts], [each[1] for each in parts])
    shares = [[torch.full_like(x, torch.nan) for x in operands] for operands in steps]
    for step, (operands, buffers, part) in enumerate(zip(steps, shares, parts, strict=True)):
        backward(laid_out(d_out), *operands, out, lse, buffers=buffers, causal=step == 1, state=part[3])
    dq, dk, dv = ([x.view_as(q) for x in pair] for pair in zip(*shares, strict=True))
    assert_within(OUT_BUDGET, [out.view_as(q)], oracle.attention(q, k, v, causal=True)[:1])
    gradients = dq[0].float() + dq[1], torch.cat(dk, 1), torch.cat(dv, 1)
    assert_within(GRADIENT_BUDGET, gradients, oracle.gradients(q, k, v, d_out, causal=True))


def mixed_step(**options):
    """A prefill beside two decodes."""
    step = Step.normal([9, 1, 1], [20, 45, 7], **options)
    return step, step.options["cu_seqlens_q"], ints(*step.lengths)


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize("num_splits", [0, 1], ids=["automatic", "batch invariant"])
def test_megatrons_dynamic_batches(num_splits):
    step, cu, used = mixed_step()
    (k, v, table), scale = step.paged(16), 128**-0.5
    options = {"cu_seqlens_q": cu, "max_seqlen_q": 9, "max_seqlen_k": 45, "seqused_k": used, "causal": True}
    options |= {
        "page_table": table,
        "softmax_scale": scale,
        "window_size": (-1, -1),
        "num_splits": num_splits,
    }
    out, _ = import_module("flash_attn.cute").flash_attn_varlen_func(step.q, k, v, **options)
    assert_within(OUT_BUDGET, [out], step.expected()[:1])

    # It offers the keywords of several releases, and passes those that the signature has.
    forward = import_module("flash_attn_3.flash_attn_interface")._flash_attn_forward
    options |= dict.fromkeys(["out", "out_", "k_new", "cu_seqlens_k", "scheduler_metadata", "pack_gqa"])
    options |= {"q": step.q, "k": k, "v": v, "window_size_left": -1, "attention_chunk": 0, "sm_margin": 0}
    assert inspect.isfunction(forward)
    step.judge(
        forward(**{name: options[name] for name in {*inspect.signature(forward).parameters} & {*options}})[:2]
    )

    attend, cu_k = import_module("flash_attn").flash_attn_varlen_func, warploom.complete_cumsum(used)
    step.judge(
        attend(step.q, k, v, cu, cu_k, 9, 45, causal=True, block_table=table, return_attn_probs=True)[:2]
    )


@pytest.mark.usefixtures("place")
def test_megatrons_static_decoding():
    """Its tensors have the length first."""
    rotate = import_module("flash_attn.layers.rotary").apply_rotary_emb
    q, k, v, *caches = (
        x.transpose(0, 1)
        for x in normal((1, 2, 4, 128), *[(1, 2, 1, 128)] * 2, *[(32, 2, 1, 128)] * 2, dtype=BF16)
    )
    (angles,), offset = normal((32, 64)), ints(20, 20)
    cos, sin = angles.cos().to(BF16), angles.sin().to(BF16)
    keys = torch.cat([caches[0][:, :20], rotate(k, cos, sin, seqlen_offsets=20)], 1)
    expected = oracle.attention(
        rotate(q, cos, sin, seqlen_offsets=20), keys, torch.cat([caches[1][:, :20], v], 1)
    )
    out = import_module("flash_attn").flash_attn_with_kvcache(
        *(q, *caches, k, v), rotary_cos=cos, rotary_sin=sin, cache_seqlens=offset, rotary_interleaved=False
    )
    assert_within(OUT_BUDGET, [out, caches[0][:, :21]], [expected[0], keys])


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize("kind", ["plain", "window and sinks", "fp8"])
def test_vllms_step(kind):
    sinks = normal((4,), dtype=BF16)[0] if kind == "window and sinks" else None
    given = {"fp8": {"dtype": FP8}, "plain": {}}.get(kind, {"window_size": (15, 0), "learnable_sink": sinks})
    step, cu, used = mixed_step(**given)
    *pages, table = step.paged(16)
    k, v = torch.stack(pages, 1).unbind(1)  # one buffer holds both
    descales = {
        f"{x}_descale": step.options.get(f"{x}_descale", torch.tensor(2.0).expand(3, 1)) for x in "qkv"
    }
    buffer, plan = (
        torch.zeros(16, 4, 128, dtype=BF16),
        torch.zeros(13, dtype=torch.int32),
    )  # padded for graphs
    token = vllm.get_scheduler_metadata(
        *(3, 9, 45, 4, 1, 128, used),
        qkv_dtype=k.dtype,
        cu_seqlens_q=cu,
        page_size=16,
        causal=True,
        num_splits=32,
    )
    plan[: len(token)] = token
    out, lse = vllm.flash_attn_varlen_func(
        q=step.q,
        k=k,
        v=v,
        out=buffer[:11],
        cu_seqlens_q=cu,
        max_seqlen_q=9,
        seqused_k=used,
        max_seqlen_k=45,
        softmax_scale=128**-0.5,
        causal=True,
        alibi_slopes=None,
        window_size=list(given.get("window_size", (-1, -1))),
        block_table=table,
        softcap=0,
        scheduler_metadata=plan[: len(token)],
        fa_version=3,
        num_splits=32,
        s_aux=sinks,
        return_softmax_lse=True,
        **descales,
    )
    step.judge((out, lse))
    assert_identical(buffer[:11], out)


@pytest.mark.usefixtures("place")
def test_sglangs_step_on_pages_of_one_row():
    step, cu, used = mixed_step()
    k, v, table = step.paged(1)
    options = {"page_table": table, "cu_seqlens_q": cu, "max_seqlen_q": 9, "causal": True, "softcap": 0.0}
    options |= {"window_size": (-1, -1), "k_descale": None, "sinks": None, "return_softmax_lse": True}
    offsets = warploom.complete_cumsum(used)
    out, lse, *_ = sglang.flash_attn_with_kvcache(
        q=step.q, k_cache=k, v_cache=v, cache_seqlens=used, cu_seqlens_k_new=offsets, num_splits=0, **options
    )
    step.judge((out, lse))
    buffer = torch.empty_like(out)
    _, lse, *_ = sglang.flash_attn_varlen_func(
        step.q, k, v, cu_seqlens_k=None, seqused_k=used, out=buffer, **options
    )
    step.judge((buffer, lse))


@pytest.mark.usefixtures("place")
def test_the_latent_decoding_of_sglang_and_vllm():
    """The cache has the latent vector and the rotary key side by side."""
    step, cu = Step.normal([1, 1], [45, 7], heads=16, dim=576, softmax_scale=0.05), ints(0, 1, 2)
    step = step._replace(v=step.k[..., :512])
    (pages, _, table), used = step.paged(16), ints(*step.lengths)
    operands, qv = (step.q[..., 512:], pages[..., 512:], pages[..., :512]), step.q[..., :512]
    options = {"cu_seqlens_q": cu, "max_seqlen_q": 1, "softmax_scale": 0.05, "causal": True}
    options["return_softmax_lse"] = True
    step.judge(
        sglang.flash_attn_with_kvcache(*operands, qv=qv, page_table=table, cache_seqlens=used, **options)[:2]
    )
    options |= {"max_seqlen_k": 45, "seqused_k": used, "block_table": table, "fa_version": 3}
    step.judge(vllm.flash_attn_varlen_func(*operands, q_v=qv, cp_world_size=1, cp_rank=0, **options))
