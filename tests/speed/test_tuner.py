"""Tuning tables, `config=`, and the search."""

import itertools
import json
import os
import random
import re
import time
from types import SimpleNamespace

import pytest
import torch

import warploom
from scripts.tune_for_model import tune_arguments
from tests.dropin.inputs import run_python
from tests.kernels.cases import BIASED, CAUSAL, ODD_SCALE, PACKED, SHIFTED, WIDEST, WINDOW
from tests.kernels.test_precise import PACKED as PRECISE
from warploom import Config, cli
from warploom.harness import judge
from warploom.harness.workload import Operands, Workload
from warploom.kernels import tuning
from warploom.store import tables
from warploom.tuner import search, trials
from warploom.tuner.trials import Outcome

SPEC = CAUSAL.spec("forward", "sm90")
# Spelt out as the first release wrote it: it must never be edited to pass.
FORMAT_1 = """{"format": 1, "entries": [
{"kernel": {"kind": "forward", "arch": "sm90", "qk_dim": 128, "v_dim": 128, "mask": "causal"},
 "config": {"tile_q": 64, "tile_k": 48, "stages": 2, "polynomial": 0, "ctas": 1},
 "how": "measured", "device": "NVIDIA H100", "length": 8192, "tflops": 600.0}
]}"""


def explained(arch="sm90", **options):
    with warploom.emulate(arch):
        return warploom.explain(*CAUSAL.case(8, 8)[:3], causal=True, **options)


def test_dispatch_uses_a_table_and_config_overrides_it(table):
    table.write_text(FORMAT_1)
    assert "_64x48_" in explained().kernel
    assert "_128x64_" in explained(config=Config(128, 64, 2)).kernel
    chosen = explained(config=(None, Config(64, 64, 2)))
    assert ("_64x48_" in chosen.kernel, "_64x64_" in chosen.backward_kernel) == (True, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1[:99], "is damaged"),
        ("[]", "is damaged"),
        ("[" * 100_000, "is damaged"),
        (FORMAT_1.replace("entries", "entry"), "is damaged"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "has format 2"),
    ],
    ids=["cut", "list", "deep", "no entries", "later"],
)
def test_a_damaged_table_is_named_and_left_as_it_is(table, text, message):
    table.write_text(text)
    with pytest.warns(RuntimeWarning, match=f"{table} {message}"):
        assert explained().kernel == SPEC.name
    with pytest.raises(SystemExit, match=f"{table} {message}"):
        cli.main(["tune", "--arch", "sm90"])
    assert table.read_text() == text


(ENTRY,) = json.loads(FORMAT_1)["entries"]
KERNEL, CONFIG = ENTRY["kernel"], ENTRY["config"]


def write(table, *entries, **notes):
    table.write_text(json.dumps({"format": 1, **notes, "entries": entries}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "entry",
    [
        ENTRY | {"kernel": KERNEL | {"ragged": False, "softcap": 0}},
        ENTRY | {"kernel": KERNEL | {"arch": "sm_90", "mask": " Causal", "kind": "FORWARD "}},
        ENTRY | {"kernel": {f" {name.upper()}": value for name, value in KERNEL.items()}},
        ENTRY | {"config": {"tile_q": 64.0, "tile_k": 48, "stages": 2}},
        ENTRY | {"remark": "from the night run"},
        {"kernel": KERNEL, "config": CONFIG},
    ],
)
def test_an_entry_as_a_person_types_it_is_used(table, entry):
    write(table, entry)
    assert "_64x48_" in explained().kernel


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (ENTRY | {"kernel": KERNEL | {"dtype": "bfloat16"}}, 'kernel has the key "dtype"'),
        (ENTRY | {"kernel": KERNEL | {"arch": "sm80\x1b"}}, 'arch is "sm80\\u001b", and must be one of sm90'),
        (
            ENTRY | {"kernel": KERNEL | {"qk_dim": 88}},
            "qk_dim is 88, but such a call takes the kernel of qk_dim 96",
        ),
        (ENTRY | {"kernel": KERNEL | {"v_dim": 512}}, "v_dim is 512, and must be from 1 to 256"),
        (ENTRY | {"kernel": KERNEL | {"ragged": "no"}}, 'ragged is "no", and must be true or false'),
        (ENTRY | {"kernel": KERNEL | {"deterministic": True}}, "deterministic is set"),
        (ENTRY | {"kernel": {"kind": "forward"}}, "kernel lacks arch, qk_dim, v_dim, mask"),
        (ENTRY | {"config": CONFIG | {"tile_k": "48"}}, 'tile_k is "48", and must be a whole number'),
        ({"kernel": KERNEL}, "it lacks config"),
        (None, "it is null, and must be an object"),
        # The first release ignored this spelling and used the entry after it.
        ({"kernel": KERNEL | {"arch": "SM90"}, "config": CONFIG | {"tile_k": 64}}, "entry 2 is for the same"),
    ],
)
def test_an_entry_that_is_not_used_is_named_and_the_others_count(table, entry, cause):
    write(table, entry, ENTRY)
    with pytest.warns(RuntimeWarning, match=re.escape(f"{table} does not use its entry 1: {cause}")):
        assert "_64x48_" in explained().kernel


def test_a_variable_that_names_no_file_is_warned_of(table):
    with pytest.warns(RuntimeWarning, match=f"there is no tuning table at {table}"):
        assert explained().kernel == SPEC.name


def test_a_huge_table_is_refused_unread(table):
    with table.open("wb") as file:
        file.truncate(2**31)
    with pytest.warns(RuntimeWarning, match="larger than the limit of 16 MiB"):
        assert explained().kernel == SPEC.name


def test_a_write_goes_through_a_link_and_keeps_all_that_people_wrote(table):
    shared, unused = table.with_name("team.json"), {"kernel": KERNEL | {"dtype": "float16"}, "config": CONFIG}
    write(shared, unused, ENTRY | {"remark": "für H100"}, owner={"team": "serving"})
    table.symlink_to(shared.name)
    new = tables.Entry(KERNEL, Config(128, 64, 2), "measured", "H200", 4096, 700.0)
    other = new._replace(kernel=KERNEL | {"mask": "full"})
    tables.add(table, new)
    tables.add(table, other)
    assert table.is_symlink()
    assert tables.read(shared) == [new, other]
    written = json.loads(shared.read_bytes())
    assert (written["owner"], written["entries"][0]) == ({"team": "serving"}, unused)
    assert written["entries"][1]["remark"] == "für H100"


def test_a_repeated_key_is_named_and_never_lost(table):
    table.write_text(text := FORMAT_1.replace('{"format"', '{"note": "one", "note": "two", "format"'))
    with pytest.warns(RuntimeWarning, match='has the key "note" twice'):
        assert "_64x48_" in explained().kernel
    with pytest.raises(SystemExit, match="writing would lose one"):
        cli.main(["tune", "--arch", "sm90"])
    assert table.read_text() == text


def test_an_illegal_configuration_is_refused(table):
    table.write_text(FORMAT_1.replace("48", "50"))
    with pytest.warns(RuntimeWarning, match="has an illegal"):
        assert explained().kernel == SPEC.name
    assert "has an illegal" in tables.faults(table)[0]
    with pytest.raises(ValueError, match=r"config is Config\(tile_q=100"):
        explained(config=Config(100, 64, 2))
    with pytest.raises(TypeError, match=r"config must be a warploom\.Config"):
        explained(config=(128, 64, 2))


def test_the_shipped_table_is_legal_and_covers_both_architectures():
    entries = tables.read(tables.SHIPPED)
    covered = {tuple(each.kernel.values()) for each in entries}
    for arch, kind, dim in itertools.product(["sm90", "sm100"], ["forward", "backward"], [64, 128, 256]):
        assert {(kind, arch, dim, dim, mask) for mask in ("full", "causal")} <= covered
    assert tables.faults(tables.SHIPPED) == []
    for entry in entries:
        assert entry.config in tuning.legal_configs(SPEC._replace(**entry.kernel))


def test_the_model_leaves_a_measured_entry(table, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    table.write_text(FORMAT_1)
    assert cli.main(["tune", "--arch", "sm90", "--passes", "forward"]) == 0
    assert "measured on NVIDIA H100" in capsys.readouterr().out
    assert table.read_text() == FORMAT_1


def test_the_list_starts_with_the_rules_choice(capsys):
    assert cli.main(["tune", "--arch", "sm100", "--passes", "backward", "--list"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        f"  {each}"
        for each in (Config(128, 256, 1, ctas=2), Config(64, 128, 1), Config(64, 128, 2), Config(128, 128, 2))
    ]


def test_a_search_starts_from_the_configuration_in_force(capsys):
    assert cli.main(["tune", "--arch", "sm100", "--passes", "forward", "--list"]) == 0
    shipped = CAUSAL.spec("forward", "sm100")
    assert shipped.config != tuning.rule(shipped)
    assert capsys.readouterr().out.splitlines()[1] == f"  {shipped.config}"


@pytest.mark.parametrize(("arch", "gpu"), [("sm90", "H200"), ("h100", "H100"), ("gh200", "H200")])
def test_the_model_is_of_the_gpu_that_arch_names(arch, gpu, table, monkeypatch):
    jobs, chips = [], []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(search, "tune", lambda given, *_: jobs.extend(given) or [])
    cli.main(["tune", "--arch", arch, "--passes", "forward"])
    monkeypatch.setattr("warploom.harness.modelled.stages", lambda *_, **__: [])
    monkeypatch.setattr(trials, "seconds", lambda _, chip: chips.append(chip.name))
    trials._modelled(jobs[0].spec, jobs[0].call, jobs[0].device_name)
    assert chips == [gpu]


def unreliable_trial(spec, call, device, gpu):
    if spec.config.tile_k == 32:
        time.sleep(600)
    if spec.config.tile_k == 64:
        os.abort()
    return Outcome(rejected="spills 8 bytes") if spec.config.tile_k == 96 else Outcome(spec.config.tile_k)


def test_a_search_survives_a_hang_and_a_crash_and_resumes(table):
    configs = [Config(128, tile_k, 2) for tile_k in (48, 32, 64, 96, 80)]
    jobs = [search.Job(SPEC, search.call_for(SPEC, 8192), "cpu", "H200", configs)]
    stopped = search.tune(jobs, table, 2, unreliable_trial)
    first = [next(stopped)[2] for _ in range(4)]
    stopped.close()
    assert [each.rejected[:24] for each in first] == [
        "",
        "fails: there was no answ",
        "fails: the process ended",
        "spills 8 bytes",
    ]
    assert not table.exists()
    resumed = [outcome for *_, outcome in search.tune(jobs, table, 60, lambda *_: Outcome(99))]
    assert resumed == [*first, Outcome(99)]
    scope = tables.Scope((5793, 11585), (1, 1))
    assert tables.read(table) == [
        tables.Entry(tables.describe(SPEC), configs[4], "modelled", "H200", 8192, 99, scope)
    ]
    assert not list(table.parent.glob("*.trials"))


def test_a_wrong_or_spilling_candidate_is_rejected(monkeypatch):
    spec = SHIFTED.spec("forward", "sm90")
    monkeypatch.setitem(judge._BUDGETS, torch.bfloat16, 0.001)  # less than bf16 can give
    outcome = trials.try_candidate(spec, search.call_for(spec, 8192), "cpu")
    assert outcome.rejected.startswith("is wrong: out is off by 0.2")
    monkeypatch.setattr(trials.cubin, "resources", lambda _: {"kernel": trials.cubin.Resources(168, 24)})
    assert trials.try_candidate(spec, search.call_for(spec, 8192), "cpu").rejected == "spills 24 bytes"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("length", [48, 8192])
def test_each_kernel_that_is_timed_has_been_checked(device, length, monkeypatch):
    """The timing's own lengths and batch can ask for another kernel than the job names."""
    checked, timed, operands_on = [], [], Workload.operands

    def ours(operands, kind, config):
        timed.append(operands.workload.spec(kind, "sm90", config))
        return dict

    monkeypatch.setattr(Workload, "operands", lambda workload, _: operands_on(workload, "meta"))
    monkeypatch.setattr(Operands, "ours", ours)
    monkeypatch.setattr(trials, "_judge", lambda spec, call, _: checked.append(trials.kernel_of(spec, call)))
    monkeypatch.setattr(trials, "median_seconds", lambda *_: [1.0])
    monkeypatch.setattr(trials, "_modelled", lambda spec, *_: timed.append(spec) or 1.0)
    monkeypatch.setattr(trials.targets, "compiled", lambda _: SimpleNamespace(cubin=b""))
    monkeypatch.setattr(trials.cubin, "resources", lambda _: {"kernel": trials.cubin.Resources(168, 0)})
    variants, kinds = [CAUSAL, SHIFTED, PACKED, WINDOW], ["forward", "backward"]
    for variant, kind, heads in itertools.product(variants, kinds, [None, (8, 2)]):
        spec = variant.spec(kind, "sm90")
        assert not trials.try_candidate(spec, search.call_for(spec, length, heads), device).rejected
        assert set(checked) == set(timed) != set()
        checked.clear()
        timed.clear()


@pytest.mark.parametrize("kind", ["forward", "backward"])
@pytest.mark.parametrize(
    "variant",
    [
        SHIFTED,
        *(pytest.param(x, marks=pytest.mark.wide) for x in (PACKED, WINDOW, BIASED, ODD_SCALE, PRECISE)),
    ],
    ids=str,
)
def test_a_sound_kernel_passes_the_check(arch, variant, kind):
    spec = variant._replace(dtype=torch.bfloat16).spec(kind, arch)  # a trial in bf16 serves both dtypes
    trials._judge(spec, trials.small_call(spec), "cpu")


@pytest.mark.wide
def test_the_command_writes_a_table_that_a_new_process_uses(table, capsys):
    assert cli.main(["tune", "--arch", "sm90", "--dims", "64", "--passes", "forward", "--most", "2"]) == 0
    assert "[2/2]" in capsys.readouterr().out
    (entry,) = json.loads(table.read_text())["entries"]
    assert 300 < entry["tflops"] < 990
    assert (entry["kernel"]["lengths"], entry["kernel"]["groups"]) == ([5793, 11585], [1, 1])
    program = """from warploom.harness.workload import Workload
print(*Workload(((8000, 8000),), (3, 3), (64, 64), {"causal": True}).spec("forward", "sm90").config)"""
    assert list(map(int, run_python("-c", program).split())) == list(entry["config"].values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--heads 7/2", "7 query heads are no multiple of 2"),
        ("--heads 8/0", "is not a count of heads"),
        ("--batch 999999999", "the call is too large"),
    ],
)
def test_a_bad_size_is_refused(table, capsys, line, message):
    with pytest.raises(SystemExit) as stop:
        cli.main(["tune", "--arch", "sm90", *line.split()])
    assert message in f"{stop.value} {capsys.readouterr().err}"


def test_a_models_shapes():
    gemma = {
        "head_dim": 256,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "max_position_embeddings": 8192,
    }
    wanted = "--dims 256 --length 8192 --masks causal window --layouts dense packed --features softcap"
    assert tune_arguments({"text_config": gemma}) == ["--heads", "16/8", *wanted.split()]
    falcon = {"hidden_size": 8192, "num_attention_heads": 128, "multi_query": True, "num_kv_heads": 8}
    assert tune_arguments(falcon)[1] == "128/1"
    assert tune_arguments(falcon | {"new_decoder_architecture": True})[1] == "128/8"


@pytest.mark.wide
@pytest.mark.parametrize("variant", [PACKED, WIDEST, WINDOW], ids=str)
@pytest.mark.parametrize("draw", range(3))
def test_a_sample_of_the_legal_configurations(machine, variant, draw):
    generator = random.Random(draw)
    pair = tuple(
        generator.choice(tuning.legal_configs(variant.spec(kind, machine.arch)))
        for kind in ("forward", "backward")
    )
    lengths = ([200, 3], [300, 70]) if variant.ragged else (200, 300)
    variant.case(*lengths, heads=1, config=pair).check(machine)
    assert tuple(spec.config for spec in machine.specs) == pair
