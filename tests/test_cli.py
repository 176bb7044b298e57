"""The `warploom` command."""

import re

import pytest

import warploom
from warploom import cli
from warploom.commands import demo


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
