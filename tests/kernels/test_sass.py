"""What ptxas made of the kernels."""

import re

import pytest

from tests.kernels.cases import CAUSAL, FULL, PACKED, SHARED, SHIFTED
from warploom.native import cubin, sass
from warploom.store import cache
from warploom.verify import ladder
from warploom.verify.place import Place

both_passes = pytest.mark.parametrize("kind", ["forward", "backward"])

# Instructions for each score in FlashAttention-4 4.0.0b43's loops at dim 128, and the share of it allowed.
FLASH_ATTENTION_4 = {
    "sm90": {"forward": {"full": 7.1, "causal": 7.1}, "backward": {"full": 11.6, "causal": 13.8}},
    "sm100": {"forward": {"full": 4.1, "causal": 3.9}, "backward": {"full": 8.6, "causal": 9.1}},
}
ALLOWED_SHARE = {"forward": 1.0, "backward": 0.92}
MASK_CODE = ("FSEL", "SEL", "R2P", "FSETP")


def compiled(variant, kind, arch):
    return cache.get(variant.spec(kind, arch))


@both_passes
@pytest.mark.parametrize("variant", SHARED, ids=str)
def test_spills(arch, variant, kind):
    """None at dim 128, and in no kernel's interior loop."""
    code = compiled(variant, kind, arch).cubin
    interior = sass.softmax_loops(code)[0]
    assert interior.count_of("LDL") == interior.count_of("STL") == 0
    if variant.dim == 128:
        assert {each.stack_bytes for each in cubin.resources(code).values()} == {0}


@pytest.mark.wide
@both_passes
@pytest.mark.parametrize(
    "variant",
    [
        *(SHIFTED._replace(**{flag: True}) for flag in ("softcap", "precise", "negative_scale")),
        CAUSAL._replace(precise=True),
        PACKED._replace(dim=192),
        FULL._replace(dim=72, v_dim=72),
    ],
    ids=str,
)
def test_the_most_crowded_interior_loops_do_not_spill(arch, variant, kind):
    interior = sass.softmax_loops(compiled(variant, kind, arch).cubin)[0]
    assert interior.count_of("LDL") == interior.count_of("STL") == 0


@both_passes
@pytest.mark.parametrize("variant", SHARED, ids=str)
def test_no_wgmma_is_serialised(variant, kind):
    """The last HGMMA of a group signals the scoreboard gsb0. If ptxas serialises them, every one does."""
    binary = compiled(variant, kind, "sm90")
    signals = re.findall(r"HGMMA[^;]*gsb0", sass.disassemble(binary.cubin))
    assert len(signals) == binary.ptx.count("wgmma.commit_group")


@both_passes
@pytest.mark.parametrize("variant", [FULL, CAUSAL, PACKED], ids=str)
def test_the_interior_loop_is_short_and_has_no_mask_code(arch, variant, kind):
    interior, *_, edge = sass.softmax_loops(compiled(variant, kind, arch).cubin)
    scores = interior.scores
    lagging_maximum = 2 if (arch, kind) == ("sm100", "forward") else 0  # one compare and one select
    assert sum(map(interior.count_of, MASK_CODE)) == lagging_maximum
    if not interior.polynomials:  # or else the next test counts it, at an equal share of them
        assert interior.size / scores <= ALLOWED_SHARE[kind] * FLASH_ATTENTION_4[arch][kind][variant.mask]
    # The mask costs a select for each score, and no branch.
    assert edge.count_of("FSEL") + edge.count_of("SEL") >= scores
    assert edge.count_of("BRA") <= interior.count_of("BRA") + 2


@pytest.mark.parametrize(("variant", "share"), [(FULL, 24), (CAUSAL, 16)], ids=str)
def test_blackwell_forward_at_the_polynomial_share_of_flash_attention_4(variant, share):
    spec = variant.spec("forward", "sm100")
    spec = spec._replace(config=spec.config._replace(polynomial=share // 4))
    interior = sass.softmax_loops(cache.get(spec).cubin)[0]
    assert (interior.polynomials, interior.scores) == (share, 128)
    assert interior.size / interior.scores <= FLASH_ATTENTION_4["sm100"]["forward"][variant.mask]


@pytest.mark.wide
@pytest.mark.parametrize("name", ["decode", "decode-256", "fp8-cache", "paged-prefill", "ranges", "dropout"])
def test_the_kernels_for_serving_and_masks_do_not_spill(arch, name):
    workload, _ = ladder.rungs(Place(arch, "cpu", arch, 2))[f"{name}/forward"]
    for spec in workload.kernels("forward", arch):
        assert {each.stack_bytes for each in cubin.resources(cache.get(spec).cubin).values()} == {0}, (
            spec.name
        )


@pytest.mark.wide
@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}/{kind}" for name in ("dim-512", "precise-64") for kind in ("forward", "backward")),
        *(f"{name}/forward" for name in ("latent", "latent-fp8", "top-k")),
    ],
)
def test_large_heads_and_precise_do_not_spill_in_an_interior_loop(arch, name):
    workload, kind = ladder.rungs(Place(arch, "cpu", arch, 2))[name]
    binary = cache.get(workload.spec(kind, arch))
    loops = sass.softmax_loops(binary.cubin)
    interiors = loops[: 3 if name == "dim-512/backward" else 1]  # it has a kernel for each gradient
    assert [each.count_of("LDL") + each.count_of("STL") for each in interiors] == [0] * len(interiors)
    signals = re.findall(r"HGMMA[^;]*gsb0", sass.disassemble(binary.cubin))
    assert len(signals) == binary.ptx.count("wgmma.commit_group")
