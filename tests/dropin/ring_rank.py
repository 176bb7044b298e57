"""One rank of the ring tests: `python -m tests.dropin.ring_rank FILE RANK SIZE [ARCH]`."""

import os
import sys
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

import warploom
from tests import oracle
from tests.calls.ways import DISGUISES
from tests.dropin.inputs import GRADIENT_BUDGET, OUT_BUDGET, assert_within, leaves, normal
from tests.tracing import ints
from warploom.integrations import ring, ring_parts
from warploom.stress.families import generate


def compare(group=None, arch=None, zigzag=True, sinks=False, cu=None, **options):
    """This rank's rows must be those of one attention over the whole sequence."""
    batch, dim, dtype = ((1,), 64, torch.bfloat16) if arch else ((2,), 8, torch.float64)
    batch, length = batch if cu is None else (), 24 * dist.get_world_size(group)
    shapes = [(*batch, length, heads, dim) for heads in (2, 1, 1, 2)]
    q, k, v, d_out, d_lse, sink = normal(*shapes, (*batch, 2, length), (2,), dtype=dtype)
    if cu is not None:
        for x in q, k, v:
            x[: cu[0]], x[cu[-1] :] = torch.nan, torch.nan
    rows = warploom.ring_positions(length, group=group, zigzag=zigzag)
    own = ..., rows, slice(None), slice(None)
    inputs = leaves(q[own], k[own], v[own], *[sink] * sinks)
    with warploom.emulate(arch) if arch else nullcontext() as device:
        given = {"learnable_sink": inputs[3] if sinks else None, "cu_seqlens": cu, **options}
        out, lse = warploom.ring_attention(*inputs[:3], group=group, zigzag=zigzag, return_lse=True, **given)
        gradients = torch.autograd.grad((out, lse), inputs, (d_out[own], d_lse[..., rows].to(lse.dtype)))
    if arch and "window_size" not in options:
        assert sum(each.mma_flops > 0 for each in device.launches) == 2 * dist.get_world_size()
    assert arch is None or any(each.mma_flops for each in device.launches)

    options |= {"learnable_sink": sink if sinks else None, "cu_seqlens_q": cu, "cu_seqlens_k": cu}
    whole, whole_lse = oracle.attention(q, k, v, **options)
    expected = oracle.gradients(q, k, v, d_out, d_lse, **options)
    assert out.dtype == dtype
    assert torch.equal(lse.isneginf(), whole_lse[..., rows].isneginf())
    lse, whole_lse = (x.masked_fill(x.isneginf(), 0) for x in (lse, whole_lse))
    assert_within(OUT_BUDGET if arch else 1e-12, [out, lse], [whole[own], whole_lse[..., rows]])
    assert_within(GRADIENT_BUDGET if arch else 1e-12, gradients[:3], [x[own] for x in expected[:3]])
    if sinks:
        dist.all_reduce(gradients[3], group=group)
        assert_within(1e-12, gradients[3:], expected[3:])


def check_precise(arch, family, sinks=False, cu=None, **options):
    """Inputs on which the default's dQ is off by 90% or more."""
    length = 40 * dist.get_world_size()
    x = generate(family, length, heads=2, kv_heads=1, causal=True)
    q, k, v, d_out = (each if cu is None else each[0] for each in x.operands)
    sink = torch.tensor([1.0, 3.0]) if sinks else None
    own = ..., warploom.ring_positions(length), slice(None), slice(None)
    inputs = leaves(q[own], k[own], v[own], *[sink] * sinks)
    with warploom.emulate(arch) if arch else nullcontext() as device:
        given = {"learnable_sink": inputs[3] if sinks else None, "cu_seqlens": cu, **options}
        out = warploom.ring_attention(*inputs[:3], causal=True, precise=True, **given)
        gradients = torch.autograd.grad(out, inputs, d_out[own])
    assert arch is None or any(each.mma_flops for each in device.launches)
    options |= {"learnable_sink": sink, "cu_seqlens_q": cu, "cu_seqlens_k": cu, "causal": True}
    expected = oracle.gradients(q, k, v, d_out, **options)
    assert out.dtype == q.dtype
    assert_within(0.01, [out], [oracle.attention(q, k, v, **options)[0][own]])
    assert_within(0.01, gradients[:3], [each[own] for each in expected[:3]])
    if sinks:
        dist.all_reduce(gradients[3])
        assert_within(0.01, gradients[3:], expected[3:])


def check_a_window_shortens_the_way():
    """Without zigzag, a window within one rank's rows needs only the previous rank's keys."""
    tags, pass_on = [], ring._Ring.pass_on
    (x,) = leaves(*normal((1, 16, 1, 8)))
    with mock.patch.object(ring._Ring, "pass_on", lambda *given: tags.append(given[2]) or pass_on(*given)):
        warploom.ring_attention(x, x, x, window_size=(16, 0), zigzag=False).sum().backward()
    assert sorted(tags) == [ring._KEYS_TAG] * 2 + [ring._GRADIENTS_TAG] * 2


def check_schedule(size):
    """Transfers span the computation, sums travel in fp32, and all ranks have the same causal work."""
    events, scores, dtypes = [], [], set()
    pass_on, wait = ring._Ring.pass_on, ring._Transfer.wait

    def started(self, tensors, tag):
        events.append("send")
        dtypes.add((tag, tensors[0].dtype))
        return pass_on(self, tensors, tag)

    def computing(function, q_index):
        def spy(*operands, **options):
            events.append("compute")
            q, k = operands[q_index : q_index + 2]
            scores.append(q.shape[1] * k.shape[1] / (2 if options.get("causal") else 1))
            return function(*operands, **options)

        return spy

    (x,) = leaves(*normal((1, 16, 1, 8), dtype=torch.bfloat16))
    with (
        mock.patch.object(ring._Ring, "pass_on", started),
        mock.patch.object(ring._Transfer, "wait", lambda self: events.append("wait") or wait(self)),
        mock.patch.object(ring_parts, "flash_attn_forward", computing(ring_parts.flash_attn_forward, 0)),
        mock.patch.object(ring_parts, "flash_attn_backward", computing(ring_parts.flash_attn_backward, 1)),
    ):
        warploom.ring_attention(x, x, x, causal=True).sum().backward()
    forward = "send compute wait " * (size - 1) + "compute "
    backward = (
        "send compute send wait " + "send compute wait send wait " * (size - 2) + "compute wait send wait"
    )
    assert events == (forward + backward).split()
    assert scores == [16 * 16 / 2] * 2 * size
    assert dtypes == {(ring._KEYS_TAG, torch.bfloat16), (ring._GRADIENTS_TAG, torch.float32)}


def check_errors(rank):
    (x,) = normal((1, 7, 1, 8))
    with pytest.raises(ValueError, match="zigzag needs an even number"):
        warploom.ring_attention(x, x, x, causal=True)
    with pytest.raises(ValueError, match="needs them equal"):
        warploom.ring_attention(x[:, :6], x, x, causal=True)
    with pytest.raises(ValueError, match="length is 7"):
        warploom.ring_positions(7)
    with pytest.raises(ValueError, match="zigzag needs an even number"):
        warploom.ring_attention(x[0], x[0], x[0], cu_seqlens=ints(0, 7))
    with pytest.raises(ValueError, match="or packed with cu_seqlens"):
        warploom.ring_attention(x, x, x, cu_seqlens=ints(0, 7))
    with pytest.raises(TypeError, match=r"cu_seqlens must be torch\.int32"):
        warploom.ring_attention(x[0], x[0], x[0], cu_seqlens=torch.tensor([0, 7]))
    with pytest.raises(TypeError, match="group must be"):
        warploom.ring_attention(x, x, x, group=[0, 1])
    with (
        mock.patch.dict(os.environ, WARPLOOM_CHECK_LENGTHS="1"),
        pytest.raises(ValueError, match="on rank 1"),
    ):
        warploom.ring_attention(x, x[:, rank:], x[:, rank:])


def check_transforms():
    """Each rank's loss is of its own rows, and the ring adds up the keys' gradients."""
    q, k, v = normal(*[(1, 4 * dist.get_world_size(), 2, 8)] * 3)
    rows = warploom.ring_positions(q.shape[1])

    def loss(k):
        return warploom.ring_attention(q[:, rows], k, v[:, rows], causal=True).sum()

    expected = [oracle.gradients(q, x, v, torch.ones_like(q), causal=True)[1][:, rows] for x in (k, -k)]
    own = k[:, rows]
    assert_within(1e-12, torch.vmap(torch.func.grad(loss))(torch.stack([own, -own])), expected)

    def packed_loss(k):
        return warploom.ring_attention(q[0, rows], k, v[0, rows], window_size=(3, 1), cu_seqlens=cu).sum()

    cu = ints(0, 3, q.shape[1])
    options = {"window_size": (3, 1), "cu_seqlens_q": cu, "cu_seqlens_k": cu}
    packed = [oracle.gradients(q[0], x[0], v[0], torch.ones_like(q[0]), **options)[1][rows] for x in (k, -k)]
    assert_within(1e-12, torch.vmap(torch.func.grad(packed_loss))(torch.cat([own, -own])), packed)
    for disguise in DISGUISES["async"], DISGUISES["negated"]:
        assert_within(1e-12, [loss(disguise(own))], [loss(own)])
    (leaf,) = leaves(own)
    (dk,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
    assert_within(1e-12, [dk], expected[:1])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dk.sum().backward()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(loss, (own,), (own,))


def check_dtensors():
    """They need a process group, which is why they are tested here."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    (x,) = normal((1, 4, 1, 8))
    spread, lengths = (DTensor.from_local(each, mesh, [Replicate()]) for each in (x, ints(1, 2)))
    for name, call in [
        ("q", lambda: warploom.flash_attn_func(spread, spread, spread)),
        ("v", lambda: warploom.flash_attn_func(x, x, spread)),
        ("out", lambda: warploom.flash_attn_forward(x, x, x, out=spread)),
        ("v_cache", lambda: warploom.flash_attn_with_kvcache(x, x, spread)),
        ("q", lambda: warploom.flash_attn_with_kvcache(spread, spread, spread)),
        ("q", lambda: warploom.ring_attention(spread, spread, spread)),
        ("x", lambda: warploom.unpad_input(spread, spread[..., 0, 0] > 0)),
    ]:
        with pytest.raises(TypeError, match=f"{name} is a DTensor"):
            call()
    assert warploom.complete_cumsum(lengths).to_local().tolist() == [0, 1, 3]


def main(file, rank, size, arch=None):
    rank, size = int(rank), int(size)
    timeout = timedelta(minutes=10)
    dist.init_process_group(
        "gloo", store=dist.FileStore(file, size), rank=rank, world_size=size, timeout=timeout
    )
    for causal in False, True:
        for zigzag in False, True:
            compare(causal=causal, zigzag=zigzag)
            compare(causal=causal, zigzag=zigzag, sinks=True, softcap=3.0, softmax_scale=0.7)
            for window in (-1, -1), (5, 3), (30, 0), (-1, 13), (17, -1):
                for cu in None, ints(0, 5, 5, 24, 24 * size), ints(2, 11, 24 * size - 7):
                    compare(causal=causal, zigzag=zigzag, window_size=window, cu=cu, sinks=not causal)
    # Groups whose ranks are not the world's. With two processes, each is a ring of one.
    groups = [dist.new_group(range(first, size, 2)) for first in (0, 1)]
    compare(groups[rank % 2], causal=True, sinks=True)
    check_schedule(size)
    check_a_window_shortens_the_way()
    check_errors(rank)
    check_transforms()
    check_dtensors()
    check_precise(None, "kv-offset-16", sinks=True)
    if arch:
        check_precise(arch, "kv-offset-16", sinks=True)
        check_precise(arch, "one-hot-16")
        check_precise(arch, "kv-offset-16", cu=ints(0, 25, 40 * size))
        compare(arch=arch, causal=True)
        compare(arch=arch, causal=True, window_size=(15, 0))
        compare(arch=arch, causal=True, window_size=(30, 0), cu=ints(0, 5, 24 * size - 3))
    dist.barrier()
    dist.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    main(*sys.argv[1:])
