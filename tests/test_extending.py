"""The worked example of docs/extending.md, applied to a copy of the source."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, blocks


def side(lines, marks):
    return "".join(f"\n{line[1:]}" for line in lines if line[0] in marks) + "\n"


@pytest.fixture
def extended(tmp_path):
    for folder in "warploom", "tests":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for block in blocks(ROOT / "docs/extending.md", "diff"):
        for excerpt in block.content.split("@@ ")[1:]:
            names, *lines = excerpt.splitlines()
            for path in map(tmp_path.joinpath, names.split()):
                text, old = path.read_text(), side(lines, " -")
                assert text.count(old) in (1, 2), f"{names} has no {old}"
                path.write_text(text.replace(old, side(lines, " +")))
    return tmp_path


def python(tree, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    child = subprocess.run(
        [sys.executable, *arguments], cwd=tree, env=environment, capture_output=True, text=True, check=False
    )
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]
    return child.stdout


def test_the_excerpts_fit_the_source_and_touch_no_architecture(extended):
    named = [path for path in (extended / "warploom").rglob("*.py") if "logit_limit" in path.read_text()]
    assert len(named) > 10
    assert not {"hopper", "blackwell"} & {part for path in named for part in path.relative_to(extended).parts}


@pytest.mark.wide
def test_the_option_works(extended):
    assert " passed" in python(
        extended, "-m", "pytest", "tests/calls/test_combinations.py", "-k", "test_the_reference_path"
    )
    assert "logit-limit/backward" in python(
        extended, "-m", "warploom", "verify", "--emulate", "sm90", "--only", "logit-limit"
    )
