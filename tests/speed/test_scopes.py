"""Table entries that are for some lengths and groups."""

import json
import re

import pytest

from tests.speed.test_tuner import CONFIG, ENTRY, KERNEL, SPEC, write
from warploom import Config, cli
from warploom.commands import precompile
from warploom.store import tables
from warploom.store.tables import Scope
from warploom.tuner import search


def scoped(tile_k, **scope):
    return {"kernel": KERNEL | scope, "config": CONFIG | {"tile_k": tile_k}}


def tile_k(*call):
    return tables.config_for(SPEC, tables.bucketing()(*call)).tile_k


def test_a_released_entry_needs_no_bucket(table):
    write(table, ENTRY | {"lengths": "a remark, as it was"})
    with pytest.warns(RuntimeWarning, match='takes "lengths" in its entry 1 as a remark'):
        assert tables.bucketing() is None
    assert tables.config_for(SPEC).tile_k == 48


def test_the_narrowest_entry_that_holds_a_call_counts(table):
    write(table, ENTRY, scoped(64, lengths=[1000, 9000]), scoped(96, lengths=[2049, 4096], groups=4))
    assert [tile_k(n, n, 4) for n in (999, 1000, 2048, 2049, 4096, 4097, 9001)] == [
        48,
        64,
        64,
        96,
        96,
        64,
        48,
    ]
    assert [tile_k(4096, 4096, group) for group in (3, 4, 5)] == [64, 96, 64]
    assert tile_k(4096, 512, 4) == tile_k(512, 4096, 4) == tables.config_for(SPEC).tile_k == 48
    assert len({tables.bucketing()(n, n, 4) for n in range(10_000)}) == 5
    assert [each.tile_k for each in tables.scoped_configs(SPEC)] == [64, 96]


def test_other_calls_keep_the_shipped_tiles(table):
    write(table, scoped(64, groups=[2, 8]))
    assert (tile_k(9, 9, 8), tile_k(9, 9, 1)) == (64, SPEC.config.tile_k)


def test_a_write_replaces_only_the_same_scope(table):
    write(table, ENTRY)
    first = tables.Entry(KERNEL, Config(128, 64, 2), scope=Scope((1, 512), (4, 4)))
    second, again = first._replace(scope=Scope((1, 512), (8, 8))), first._replace(config=Config(64, 64, 2))
    for entry in first, second, again:
        tables.add(table, entry)
    assert tables.read(table)[1:] == [again, second]
    assert json.loads(table.read_text())["entries"][0] == ENTRY


def test_the_tuners_entry_reaches_only_calls_like_its_own(table):
    job = search.Job(SPEC, search.call_for(SPEC, 4096, (32, 8)), "cpu", "H200", [Config(128, 64, 2)])
    tables.add(table, tables.Entry(KERNEL, *job.configs, scope=job.scope))
    calls = (4096, (32, 8)), (3000, (4, 1)), (2048, (32, 8)), (8192, (32, 8)), (4096, (32, 4))
    chosen = [search.call_for(SPEC, *each).spec("forward", "sm90").config.tile_k for each in calls]
    assert chosen == [64, 64, 128, 128, 128]


@pytest.mark.parametrize(("length", "jobs"), [(4096, 0), (6000, 0), (8192, 1)])
def test_the_model_leaves_only_the_calls_of_a_measured_entry(table, monkeypatch, length, jobs):
    asked = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(search, "tune", lambda jobs, *_: asked.extend(jobs) or [])
    write(table, scoped(64, lengths=[3000, 5000]) | {"how": "measured"})
    cli.main(["tune", "--arch", "sm90", "--passes", "forward", "--length", str(length)])
    assert len(asked) == jobs


def test_precompile_builds_the_scoped_tiles_after_the_usual_ones(table, monkeypatch):
    built = []
    monkeypatch.setattr(precompile, "build", lambda specs, *_: built.extend(specs))
    write(table, scoped(64, groups=4), scoped(96, lengths=[1, 512]), scoped(64, groups=8))
    assert cli.main(["precompile", "--arch", "sm90", "--passes", "forward", "--layouts", "dense"]) == 0
    for pack in 1, 4:
        assert [spec.config.tile_k for spec in built if spec.pack == pack] == [128, 64, 96]


@pytest.mark.parametrize(
    ("scope", "cause"),
    [
        ({"lengths": [9, 1]}, "lengths is from 9 to 1"),
        ({"lengths": [1, 2, 3]}, "lengths has 3 items"),
        ({"groups": 0}, "groups is from 0 to 0"),
        ({"groups": "4"}, 'groups is "4", and must be a whole number'),
    ],
)
def test_a_bad_scope_is_named(table, scope, cause):
    write(table, scoped(64, **scope))
    with pytest.warns(RuntimeWarning, match=re.escape(f"does not use its entry 1: {cause}")):
        assert tables.bucketing() is None
