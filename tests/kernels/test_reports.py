"""What the sanitizer says about a fault in one of our kernels."""

import linecache
import re
from pathlib import Path

import pytest

import warploom.kernels
from tests.kernels.cases import PACKED, PACKED_WINDOW
from warploom.emulator import Hazard, program
from warploom.store import cache


def python_at(source, family):
    name, line = re.match(r"(\w+\.py):(\d+)", source).groups()
    folders = (
        Path(warploom.kernels.__file__).parent / part for part in (family, f"{family}/backward", "common")
    )
    return "".join(linecache.getline(str(folder / name), int(line)) for folder in folders)


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_every_wait_is_blamed_on_the_line_of_python_that_waits(arch, kind):
    spec = PACKED.spec(kind, arch)
    programs = program.load(cache.get(spec).ptx).values()
    sources = {each.source for code in programs for each in code.statements if "try_wait" in each.modifiers}
    assert len(sources) > 5
    for source in sources:
        assert re.search(r"wait|acquire|reclaim|drain|load|next", python_at(source, spec.family)), source


def test_sums_in_no_fixed_order_are_an_error_if_asked(arch):
    len_k = 3 * PACKED_WINDOW.tiles(arch)[1]
    case = PACKED_WINDOW.case([9], [len_k], heads=1, window_size=(len_k, 0))
    with (
        warploom.emulate(arch, deterministic=True),
        pytest.raises(Hazard, match=r"unordered-sum.*\n.*\.py:\d+"),
    ):
        case.attend()
