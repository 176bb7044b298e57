"""Imports run one way, and nothing heavy loads before it is needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import warploom

ROOT = Path(warploom.__file__).parent
_DEVICE_BASE = ["kernels.spec", "kernels.tuning", "kernels.common"]
# What each part may import from the package, besides itself.
ALLOWED = {
    "kernels.spec": [],
    "kernels.tuning": ["kernels.spec"],
    "kernels.common": _DEVICE_BASE,
    "kernels.hopper": _DEVICE_BASE,
    "kernels.blackwell": _DEVICE_BASE,
    "kernels.compiler": [*_DEVICE_BASE, "native.binary"],
    "kernels.cache": ["kernels", "native", "store"],
    "native": [],
    "emulator": ["native"],
    "interface": ["kernels.spec", "kernels.tuning", "kernels.cache", "native", "emulator", "store"],
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, *parts):
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imported_by(*parts):
    return {
        (module, name) for module, path in MODULES.items() if within(module, *parts) for name in imports(path)
    }


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_run_one_way(part):
    allowed = [f"warploom.{other}" for other in (part, *ALLOWED[part])]
    assert not {
        each for each in imported_by(part) if within(each[1], "warploom") and not within(each[1], *allowed)
    }


@pytest.mark.parametrize(
    ("parts", "forbidden"),
    [
        (["kernels", "emulator", "native"], ["torch"]),
        (["interface", "emulator", "native", "kernels.cache", "kernels.tuning"], ["cutlass"]),
        (["kernels"], ["__future__"]),  # postponed annotations hide Constexpr from the DSL
        (list(MODULES), ["flash_attn", "quack", "tests"]),
    ],
    ids=lambda names: names[0],
)
def test_outside_imports(parts, forbidden):
    assert not {each for each in imported_by(*parts) if within(each[1], *forbidden)}


def test_the_spec_needs_only_the_standard_library():
    assert {name.partition(".")[0] for _, name in imported_by("kernels.spec")} <= sys.stdlib_module_names


def test_the_reference_path_loads_neither_the_dsl_nor_the_emulator():
    program = """
import sys, torch, warploom
x = torch.ones(1, 4, 1, 8, requires_grad=True)
warploom.flash_attn_func(x, x, x, window_size=(1, 0)).sum().backward()
warploom.explain(x, x, x)
print(*sys.modules)
"""
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    heavy = "cutlass", "tvm_ffi", "warploom.emulator", "warploom.kernels.cache"
    assert "warploom.interface.reference" in loaded
    assert not [name for name in loaded.split() if within(name, *heavy)]
