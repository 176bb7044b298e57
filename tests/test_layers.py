"""Imports run one way, and nothing heavy loads before it is needed."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import warploom

ROOT = Path(warploom.__file__).parent
# From the top down. Each imports only from those below it.
ORDER = [
    *("__main__", "cli", "commands", "verify", "tuner", "stress", "harness"),
    *("__init__", "usage", "compat", "integrations", "interface", "reference", "store", "core"),
    *("timing", "kernels", "emulator", "native"),
]
FAMILIES = "kernels.hopper", "kernels.blackwell"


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


def folder_of(name):
    """`import warploom` and its public names stand for the package's own `__init__`."""
    folder = name.split(".")[1:2]
    return folder[0] if folder and folder[0] in ORDER else "__init__"


def test_every_folder_has_a_place_in_the_order():
    assert {module.partition(".")[0] for module in MODULES} == set(ORDER)


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_downwards(folder):
    above = ORDER[: ORDER.index(folder)]
    imported = {each for each in imported_by(folder) if within(each[1], "warploom")}
    assert not {each for each in imported if folder_of(each[1]) in above}


@pytest.mark.parametrize("part", ["kernels.common", *FAMILIES])
def test_the_architectures_share_only_what_is_common(part):
    others = [f"warploom.{family}" for family in FAMILIES if family != part]
    assert not {each for each in imported_by(part) if within(each[1], *others)}


def test_the_kernels_know_nothing_of_the_emulator():
    assert not {each for each in imported_by("kernels") if within(each[1], "warploom.emulator")}


@pytest.mark.parametrize(
    ("parts", "forbidden"),
    [
        (["usage", "kernels", "emulator", "native"], ["torch"]),
        (["interface", "reference", "store", "core", "emulator", "native", "kernels.tuning"], ["cutlass"]),
        (["kernels"], ["__future__"]),  # postponed annotations hide Constexpr from the DSL
        (list(MODULES), ["flash_attn", "quack", "benchmarks", "scripts"]),
    ],
    ids=lambda names: names[0],
)
def test_outside_imports(parts, forbidden):
    assert not {each for each in imported_by(*parts) if within(each[1], *forbidden)}


def test_specs_arguments_and_budgets_need_only_the_standard_library():
    plain = ["kernels.chips", "kernels.spec", "kernels.abi", *(f"{family}.budget" for family in FAMILIES)]
    allowed = [*sys.stdlib_module_names, *(f"warploom.{part}" for part in plain)]
    assert not {each for each in imported_by(*plain) if not within(each[1], *allowed)}


def test_nothing_outside_the_tests_imports_from_them():
    repository = Path(__file__).parents[1]
    folders = [each for each in repository.glob("[!.]*/") if each.name not in ("tests", "build", "dist")]
    assert {"warploom", "benchmarks", "scripts", "examples"} <= {each.name for each in folders}
    own = [each for each in folders if not (each / "pyvenv.cfg").exists()]
    paths = [*repository.glob("*.py"), *(path for folder in own for path in folder.rglob("*.py"))]
    assert not [path for path in paths if any(within(name, "tests") for name in imports(path))]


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
    heavy = "cutlass", "tvm_ffi", "warploom.emulator", "warploom.store.cache"
    assert "warploom.reference.attention" in loaded
    assert not [name for name in loaded.split() if within(name, *heavy)]


def test_an_import_calls_nothing_private_in_torch():
    """A release of torch may drop such a function, and that must not cost the whole package."""
    program = """
import sys, torch

def note(frame, event, builtin):
    if event == "call":
        caller, module, name = frame.f_back, frame.f_globals.get("__name__"), frame.f_code.co_name
    elif event == "c_call":
        caller, name = frame, builtin.__name__
        module = builtin.__module__ or type(builtin.__self__).__module__
    else:
        return
    if str(caller.f_globals.get("__name__")).startswith("warploom") and str(module).startswith("torch"):
        print(module, name)

sys.setprofile(note)
import warploom
print("imported")
warploom.core.conditions.has_memory(torch.ones(1))
"""

    def private(lines):
        calls = [line.split() for line in lines.splitlines()]
        return {f"{module}.{name}" for module, name in calls if is_private(module, name)}

    def is_private(module, name):
        if name.startswith("__"):  # an operator, or a constructor
            return False
        public, _, hidden = module.partition("._")  # a public module may export what a private one defines
        return name.startswith("_") or (hidden and not hasattr(importlib.import_module(public), name))

    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    at_import, later = printed.split("imported\n")
    assert private(at_import) == set()
    assert "torch._C._has_storage" in private(later)  # so the probe does see such a call


def test_the_interface_stays_small():
    assert sum(len(path.read_text().splitlines()) for path in ROOT.glob("interface/*.py")) < 1600


def test_an_operation_on_scores_is_named_in_few_files():
    """It reaches the main loops through the chain in kernels/common/scores.py."""
    lower = ORDER[ORDER.index("interface") :]
    naming = [
        name for name, path in MODULES.items() if within(name, *lower) and "softcap" in path.read_text()
    ]
    assert not [name for name in naming if within(name, *FAMILIES)]
    assert len(naming) <= 10, naming
