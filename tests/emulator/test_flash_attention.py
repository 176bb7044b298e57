"""The emulator's proof: FlashAttention-4 is right on hardware, so it must be right here, with no error."""

import pytest
import torch

from benchmarks import emulated_fa4
from tests import oracle
from tests.dropin.inputs import normal
from warploom.emulator.queues import SCHEDULES

OUT_BUDGET, GRADIENT_BUDGET = 0.005, 0.006
HEADS = 2


def expected_warnings(arch, dim, packed, schedule):
    """By a part of the kernel's name. The others have none."""
    whole_warp_store = set() if packed else {"repeated-store"}
    if arch == "sm90":
        forward, backward = {"phase-overrun", "repeated-store"}, whole_warp_store
    else:
        forward = {"tcgen05-fence", "tcgen05-wait", "unpublished", *whole_warp_store}
        backward = {"tcgen05-fence", *whole_warp_store}
        backward |= {"setmaxnreg"} if packed else {"early-exit", "phase-overrun"}
        backward |= {"setmaxnreg"} if dim == 96 else set()
        backward |= {"mbarrier", "setmaxnreg"} if dim == 128 else set()
        backward |= {"early-exit"} if schedule == "late" else set()  # nobody waits for its last commit
    return {"flash_fwd": forward, "flash_bwd_preprocess": {"race"}, f"flash_bwd_{arch}": backward}


def prove(arch, dim, causal, schedules, packed=False):
    generator = torch.Generator().manual_seed(0)
    shapes = [(length, HEADS, dim) for length in (300, 428, 428, 300)]
    q, k, v, d_out = (torch.randn(shape, generator=generator).bfloat16() for shape in shapes)
    options, hints = {"causal": causal}, {}
    if packed:  # two sequences, and one key head
        k, v = k[:, :1].contiguous(), v[:, :1].contiguous()
        options["cu_seqlens_q"], options["cu_seqlens_k"] = torch.tensor([[0, 70, 300], [0, 130, 428]]).int()
        hints = {"max_seqlen_q": 230, "max_seqlen_k": 298}
    else:
        q, k, v, d_out = q[None], k[None], v[None], d_out[None]
    out, lse = oracle.attention(q, k, v, **options)
    gradients = oracle.gradients(q, k, v, d_out, **options)

    case = {"q": q, "k": k, "v": v, "d_out": d_out, **options, **hints}
    results = emulated_fa4.call(arch, [{**case, "schedule": each} for each in schedules])
    for schedule, result in zip(schedules, results, strict=True):
        count = sum(launch["instructions"] for launch in result["launches"])
        print(f"\n{arch}, dim {dim}: {count:,} warp instructions in {result['seconds']:.1f} s of CPU")
        assert oracle.relative_error(result["out"], out) < OUT_BUDGET
        assert oracle.relative_error(result["lse"], lse) < 1e-5
        for actual, expected in zip(result["gradients"], gradients, strict=True):
            assert oracle.relative_error(actual, expected) < GRADIENT_BUDGET
        known = expected_warnings(arch, dim, packed, schedule)
        for launch in result["launches"]:
            kinds = next((kinds for part, kinds in known.items() if part in launch["name"]), set())
            assert {kind for kind, _ in launch["warnings"]} == kinds, launch["name"]
    return results


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
@pytest.mark.wide
def test_causal_forward_and_backward(arch):
    prove(arch, 128, causal=True, schedules=["random"])


@pytest.mark.wide
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_every_schedule(arch, dim, causal):
    prove(arch, dim, causal, SCHEDULES)


@pytest.mark.wide
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_packed_batches(arch):
    prove(arch, 64, causal=True, schedules=SCHEDULES, packed=True)


@pytest.mark.wide
@pytest.mark.parametrize(("arch", "dim"), [("sm90", 32), ("sm100", 96)])
def test_the_64_byte_swizzle(arch, dim):
    """These come in panels of 32 columns, as in our kernels. For sm90 at 96, see the emulator's limits."""
    (result,) = prove(arch, dim, causal=True, schedules=["random"])
    assert 64 in result["new_mma_swizzles"]


def prove_forward(arch, case, expected, change):
    """Return the kernel's PTX and the kinds of its warnings."""
    results = emulated_fa4.call(arch, [{**case, "schedule": each} for each in SCHEDULES], change)
    for result in results:
        errors = [oracle.relative_error(result[x], y) for x, y in zip(("out", "lse"), expected, strict=True)]
        print(f"\nThe output is off by {errors[0]:.2%}")
        assert errors[0] < (OUT_BUDGET if case["q"].dtype == torch.bfloat16 else OUT_BUDGET / 8)
        assert errors[1] < 1e-5
    launches = [launch for result in results for launch in result["launches"]]
    return launches[-1]["ptx"], {kind for launch in launches for kind, _ in launch["warnings"]}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("dtype", "name", "dim", "causal"),
    [(torch.bfloat16, "bf16", 128, True), (torch.float16, "f16", 64, False)],
    ids=["bf16", "f16"],
)
def test_the_forward_for_ampere(dtype, name, dim, causal):
    """It is built for Hopper, which keeps these instructions."""
    q, k, v = normal(*((1, length, HEADS, dim) for length in (300, 428, 428)), dtype=dtype)
    case = {"q": q, "k": k, "v": v, "causal": causal}
    ptx, warnings = prove_forward("sm90", case, oracle.attention(**case), "ampere")
    assert f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32" in ptx
    assert "cp.async.cg" in ptx
    assert "cp.async.wait_group" in ptx
    assert warnings == set()


@pytest.mark.wide
def test_gathered_queries_on_blackwell():
    """A group of three heads does not divide the tile, so Q comes by cp.async, with an mbarrier's arrival."""
    q, k, v = normal((1, 300, 3, 64), (1, 428, 1, 64), (1, 428, 1, 64), dtype=torch.bfloat16)
    case = {"q": q, "k": k, "v": v, "causal": True}
    ptx, warnings = prove_forward("sm100", case | {"pack_gqa": True}, oracle.attention(**case), "fenced")
    assert "cp.async.mbarrier.arrive.noinc" in ptx
    assert warnings == {"tcgen05-fence", "tcgen05-wait", "unpublished"}  # as without cp.async


@pytest.mark.wide
def test_absorbed_mla_on_one_cta():
    """Its MMAs are weight-stationary, and it copies Q to both halves of tensor memory's lanes."""
    q, k, v, qv = normal(
        (1, 5, 16, 64), (1, 300, 1, 64), (1, 300, 1, 512), (1, 5, 16, 512), dtype=torch.bfloat16
    )
    case = {"q": q, "k": k, "v": v, "qv": qv, "causal": True}
    out, lse = oracle.attention(torch.cat([q, qv], -1), torch.cat([k, v], -1), v, causal=True)
    ptx, warnings = prove_forward("sm100", case, (out, lse.mT), "one CTA")
    assert "tcgen05.cp.cta_group::1.64x128b.warpx2::02_13" in ptx
    assert "tcgen05.mma.ws" in ptx
    assert warnings == {"mbarrier", "repeated-store", "setmaxnreg", "tcgen05-fence"}
