"""Programs and command lines written against the released commit keep working."""

import copy
import inspect
import json
import shlex
from dataclasses import asdict

import pytest
import torch

import warploom
from tests.released import FIXTURES, PROGRAM, calls, surface
from warploom import cli, stress

RELEASED = json.loads((FIXTURES / "surface.json").read_text())
# These two follow an --inputs file now, since the old defaults misread some. Without one they are as before.
CORRECTED = [
    "warploom stress: the default of --dtype was 'bfloat16' and is None",
    "warploom stress: the default of --layout was 'blhd' and is None",
]


def breaks_today():
    return [each for each in surface.breaks(RELEASED, surface.describe()) if each not in CORRECTED]


def test_nothing_released_is_gone_or_changed():
    assert breaks_today() == []


def _breaks_after(section, name, change):
    changed = copy.deepcopy(RELEASED)
    if change is None:
        del changed[section][name]
    else:
        changed[section][name] = change(changed[section][name])
    return surface.breaks(RELEASED, changed)


@pytest.mark.parametrize(
    ("function", "noticed"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a, b=1, new=0, *, other=0, c=2, **rest: 0, None),
        (lambda a=0, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda x=0, b=1, *, c=2: 0, "a is gone"),
        (lambda a, new=0, b=1, *, c=2: 0, "b has moved"),
        (lambda a, *, b=1, c=2: 0, "b was POSITIONAL_OR_KEYWORD and is KEYWORD_ONLY"),
        (lambda a, /, b=1, *, c=2: 0, "a was POSITIONAL_OR_KEYWORD and is POSITIONAL_ONLY"),
        (lambda a, b=True, *, c=2: 0, "the default of b was 1 and is True"),
        (lambda a, b=1, *, c: 0, "the default of c was 2 and is None"),
        (lambda a, b=1, *, c=2, new: 0, "new is new and has no default"),
    ],
)
def test_the_check_tells_a_broken_signature_from_a_grown_one(function, noticed):
    old, new = (
        RELEASED | {"signatures": {"f": surface.parameters(each)}}
        for each in (lambda a, b=1, *, c=2: 0, function)
    )
    assert surface.breaks(old, new) == ([f"f: {noticed}"] if noticed else [])


def _flag(flag, **facts):
    return lambda flags: flags | {flag: flags["--arch"] | facts}


@pytest.mark.parametrize(
    ("section", "name", "change", "noticed"),
    [
        ("signatures", "warploom.compat.fa3:flash_attn_combine", None, "is gone"),
        ("signatures", "warploom:Config", lambda old: [old[1], old[0], *old[2:]], "tile_q has moved"),
        ("attributes", "warploom.emulator:Launch", lambda old: set(old) - {"warps"}, "warps is gone"),
        ("bases", "warploom.emulator:Hazard", lambda old: old[:1], "EmulatorError is gone"),
        ("schemas", "attention", lambda old: old.replace(") ->", ", int new=0) ->"), None),
        ("schemas", "attention", lambda old: old.replace(") ->", ", int new) ->"), "has no default"),
        ("schemas", "attention", lambda old: old.replace("SymInt?", "int?"), "arguments have changed"),
        ("schemas", "attention", lambda old: old.replace("v, ", "v, int new, ", 1), "arguments have changed"),
        ("schemas", "attention", lambda old: old[:-1] + ", Tensor)", "results have changed"),
        ("commands", "warploom demo", None, "is gone"),
        ("commands", "warploom tune", _flag("--new"), None),
        ("commands", "warploom tune", _flag("--new", required=True), "has become required"),
        ("commands", "warploom tune", _flag("--arch", choices=["sm90"]), "has lost choices"),
        ("commands", "warploom tune", _flag("--arch", default="['sm90']"), "the default of --arch"),
        ("commands", "warploom tune", _flag("--arch", nargs=None), "the nargs of --arch"),
    ],
)
def test_the_check_notices_a_planted_break(section, name, change, noticed):
    found = _breaks_after(section, name, change)
    assert noticed in found[0] if noticed else found == []


def test_a_break_in_the_package_itself_is_noticed(monkeypatch):
    monkeypatch.setitem(inspect.unwrap(warploom.flash_attn_func).__kwdefaults__, "bottom_right", False)
    monkeypatch.setattr(warploom, "__all__", [name for name in warploom.__all__ if name != "pad_input"])
    assert breaks_today() == [
        "warploom:flash_attn_func: the default of bottom_right was True and is False",
        "warploom:pad_input: is gone",
    ]


@pytest.mark.parametrize("causal", [False, True])
def test_the_keywords_behind_double_stars_are_taken_with_their_released_defaults(causal):
    q, k, v = calls.operands((1, 3), (1, 5), 64)
    out, lse = warploom.flash_attn_forward(q, k, v, causal=causal)
    unsaid = {"causal": True} if causal else {}
    for options in unsaid, RELEASED["forwarded"]["options"] | unsaid:
        torch.testing.assert_close(
            warploom.flash_attn_forward(q, k, v, **options), (out, lse), rtol=0, atol=0
        )
        with warploom.emulate("sm90"):
            assert warploom.explain(q, k, v, **options) == warploom.explain(q, k, v, causal=causal)
    gradients = [
        warploom.flash_attn_backward(q, q, k, v, out, lse, **options)
        for options in (unsaid, RELEASED["forwarded"]["options"] | unsaid)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_stress_takes_the_released_settings_with_their_defaults():
    settings = RELEASED["forwarded"]["stress"]
    for given in {}, settings:
        report = stress.run("default", only="values/sink-12/causal/63", **given)
        assert len(report.results) == 1
        assert json.loads(json.dumps(asdict(report.settings))).items() >= settings.items()


def test_the_stress_command_runs_with_the_released_settings(tmp_path):
    report = tmp_path / "report.json"
    assert cli.main(["stress", "--only", "values/sink-12/causal/63", "--json", str(report)]) == 0
    assert json.loads(report.read_text())["settings"].items() >= RELEASED["forwarded"]["stress"].items()


@pytest.mark.parametrize(
    "line",
    [
        "precompile --dims 8 72 192/128 256 --page-sizes 0 16 256 --groups 1 6 --jobs 3 --bundle kernels/",
        "info --dims 64/256 --page-sizes 48 --groups 128",
        "tune --dims 192/128 --length 4096 --most 1 --table t.json --timeout 5",
        "stress --impl a:b,c=1 --impl sdpa --only a b --only c --device cuda:1 --budget 0.5 --timeout 0.5",
        "stress --lengths 0 1 --dim 72 --heads 4 --kv-heads 2 --seed 3 --json a.json --heatmap a.png",
        "stress --inputs a.pt --softmax-scale -0.5",
    ],
)
def test_flags_take_the_values_that_they_took(line):
    _, unknown = surface.command_parser().parse_known_args(shlex.split(line))
    assert unknown == []


def test_a_saved_program_loads_and_runs_at_other_lengths():
    module = torch.export.load(PROGRAM).module()
    calls.check_both_passes(module, *calls.operands((1, 77), (1, 77), 128), causal=True)


# WARPLOOM_BUNDLE, WARPLOOM_CACHE_DIR, WARPLOOM_TUNING and CC are in test_bundle.py and test_tiles.py.
def test_warploom_strict_makes_the_reference_path_an_error(monkeypatch):
    operands = calls.operands((1, 4), (1, 4), 64, torch.float64)
    with warploom.emulate("sm90"), calls.as_on_a_gpu():
        monkeypatch.delenv("WARPLOOM_STRICT", raising=False)
        assert warploom.flash_attn_func(*operands).isfinite().all()
        monkeypatch.setenv("WARPLOOM_STRICT", "1")
        with pytest.raises(NotImplementedError, match="float64"):
            warploom.flash_attn_func(*operands)


def test_warploom_check_lengths_makes_a_bad_length_an_error(monkeypatch):
    arguments = *calls.operands((4,), (4,), 64), calls.ints(0, 4), calls.ints(0, 9)
    monkeypatch.delenv("WARPLOOM_CHECK_LENGTHS", raising=False)
    assert warploom.flash_attn_varlen_func(*arguments).isfinite().all()
    monkeypatch.setenv("WARPLOOM_CHECK_LENGTHS", "1")
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        warploom.flash_attn_varlen_func(*arguments)
