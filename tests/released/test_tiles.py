"""Released configs and table entries keep their meaning."""

import json

import pytest

import warploom
from tests.released import FIXTURES, TABLE, tiles
from tests.released.processes import python

RECORDED = json.loads((FIXTURES / "tiles.json").read_text())


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm103"])
def test_every_released_config_is_still_legal_and_gives_its_tiles(arch):
    kernels = {key: configs for key, configs in RECORDED["legal"].items() if f", {arch}, " in key}
    assert kernels
    with warploom.emulate(arch):
        for key, configs in kernels.items():
            label, _, kind = key.split(", ")
            for fields in configs.split():
                config = warploom.Config(*map(int, fields.split(",")))
                assert tiles.chosen_tiles(label, kind, config) == tiles.tiles_of(config), key


def test_each_entry_of_the_released_table_selects_its_tiles_without_a_warning():
    found = json.loads(
        python("-W", "error::RuntimeWarning", "-m", "tests.released.tiles", WARPLOOM_TUNING=TABLE)
    )
    assert {key: found[key] for key in RECORDED["tuned"]} == RECORDED["tuned"]
