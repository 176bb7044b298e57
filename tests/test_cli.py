"""The `warploom` command."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import warploom
from warploom import cli, usage
from warploom.commands import demo, selection
from warploom.stress.settings import Settings


def test_the_demo_runs_both_passes_of_both_calls(arch, capsys):
    assert cli.main(["demo", "--emulate", arch]) == 0
    printed = capsys.readouterr().out
    kernels = re.findall(rf"(\w+?)_{arch}_(\w+)\n.* [1-9]\d* registers .* [1-9]\d* KiB", printed)
    assert [(kind, "ragged" in rest) for kind, rest in kernels] == [
        (kind, ragged) for ragged in (False, True) for kind in ("forward", "backward")
    ]
    errors = [float(error) for error in re.findall(r"(?:out|dq|dk|dv) ([\d.]+)%", printed)]
    assert len(errors) == 8
    assert all(0.1 < error < 0.5 for error in errors)  # rounding to bf16 alone gives more than 0.1%


def test_the_demo_fails_if_a_result_is_over_budget(arch, capsys, monkeypatch):
    packed = list(demo._examples())[-1]
    monkeypatch.setattr(demo, "_examples", lambda: [packed])
    monkeypatch.setitem(demo._BUDGETS, "dk", 1e-4)
    assert cli.main(["demo", "--emulate", arch]) == 1
    assert "over budget" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "status", "text"),
    [
        (["--version"], 0, warploom.__version__),
        (["--help"], 0, "demo"),
        ([], 2, "required: command"),
        (["demo", "--emulate", "sm80"], 2, "invalid choice"),
    ],
)
def test_usage(argv, status, text, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(argv)
    assert stopped.value.code == status
    assert text in "".join(capsys.readouterr())


def parsed(line):
    return usage.parser("").parse_args(line.split())


@pytest.mark.parametrize("start", ["script", "module"])
@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ("stress --help", 0, "--impl"),
        ("tune --arch a100", 2, "--arch"),
        ("info --model m --dims 128", 2, "--dims"),
    ],
)
def test_help_and_usage_errors_do_not_wait_for_torch(start, words, status, text, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(99)")
    script = shutil.which("warploom", path=Path(sys.executable).parent)
    command = [script] if start == "script" else [sys.executable, "-m", "warploom"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{Path(warploom.__file__).parents[1]}"}
    done = subprocess.run([*command, *words.split()], env=environment, capture_output=True, text=True)
    assert done.returncode == status
    assert text in done.stdout + done.stderr


@pytest.mark.parametrize("started_as", [["app.py"], ["-m", "app"], ["-c", "import warploom"]])
def test_another_programs_arguments_are_left_alone(started_as, monkeypatch, capsys):
    monkeypatch.setattr(sys, "orig_argv", ["python", *started_as, "warploom", "--help"])
    monkeypatch.setattr(sys, "argv", [started_as[0], "warploom", "--help"])
    usage.answer_early("")
    assert capsys.readouterr() == ("", "")


def test_a_gpus_name_stands_for_its_architecture():
    arguments = parsed("info --arch H100 h200 sm_100a GB300")
    assert selection.architectures(arguments) == ["sm90", "sm100", "sm103"]
    assert parsed("verify --emulate B200").emulate == "sm100"


def test_the_defaults_of_stress_are_those_of_its_function():
    given = vars(parsed("stress --dtype bfloat16 --layout blhd"))
    assert Settings(**{each.name: given[each.name] for each in fields(Settings)}) == Settings()


@pytest.mark.parametrize(("more", "warns"), [("", True), ("--groups 1", False)])
def test_pages_without_groups_are_said_to_suit_no_gqa_model(more, warns, capsys):
    selection.specs(parsed(f"info --page-sizes 16 {more}"), ["sm90"])
    assert ("give --groups or --model" in capsys.readouterr().err) == warns


def test_every_feature_that_is_offered_adds_a_kernel():
    def count(more):
        return len(selection.specs(parsed(f"info --page-sizes 16 --groups 1 {more}"), ["sm90"]))

    assert not [name for name in usage.kernels.FEATURES if count(f"--features {name}") <= count("")]


def test_calls_that_no_kernel_takes_are_named_and_left_out(capsys):
    specs = selection.specs(parsed("info --dims 512 64/512 --features qv"), ["sm90"])
    assert {(spec.kind, spec.qk_dim) for spec in specs if spec.qv} == {("forward", 64)}
    assert "no kernel, since qv has head dim 512 beside q's 512" in capsys.readouterr().err
