"""`warploom stress` as a user runs it: its output, a user's own tensors, and bad input."""

import argparse
import json
import shlex
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from matplotlib.image import imread

from tests.stress import models
from warploom import cli, stress
from warploom.stress.families import generate
from warploom.stress.inputs import OPERANDS

MODEL = "tests.stress.models:flash_attn_func"
FAULTY = f"{MODEL},fault=rounded-delta"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def command(words):
    return cli.main(["stress", "--device", "cpu", *shlex.split(words)])


def read_json(name):
    return json.loads(Path(name).read_text(), parse_constant=pytest.fail)


def tensors(family="normal", prefix="", **shape):
    return {
        prefix + name: x for name, x in zip(OPERANDS, generate(family, 70, **shape).operands, strict=True)
    }


def test_a_run_shows_progress_and_a_table_and_writes_both_files(capsys):
    cases = "--only values/ties values/normal memory/unused-rows --lengths 0 65"
    assert command(f"--impl {MODEL} --impl sdpa {cases} --json all.json --heatmap all.png") == 1
    printed, progress = capsys.readouterr()
    assert "sdpa: 5/9 values/ties" in progress
    row = next(line.split() for line in printed.splitlines() if line.strip().startswith("values/ties"))
    assert (row[1], row[6:8]) == ("ok", ["FAIL", "2/4"])
    assert "sdpa: 6 passed, 2 failed, 1 skipped" in printed
    written = read_json("all.json")
    assert (written["format_version"], written["passed"], len(written["results"])) == (1, False, 18)
    failed = [each for each in written["results"] if each["status"] == "failed"]
    assert [each["case"] for each in failed] == ["values/ties/full/65", "values/ties/causal/65"]
    assert all(each["scores"]["dq"]["error"] > 0.1 and each["repeat"] in printed for each in failed)
    red, _, blue, _ = imread("all.png")[:, :-150].transpose(2, 0, 1)  # without the colour bar
    assert (red - blue > 0.2).any()
    assert (blue - red > 0.1).any()


def test_the_printed_command_repeats_a_failure_exactly():
    settings = {"seed": 7, "dim": 32, "heads": 4, "kv_heads": 2, "lengths": [33, 70], "budget": 0.02}
    failure = stress.run(FAULTY, only="values/sink-12", device="cpu", **settings).failures[-1]
    assert cli.main([*shlex.split(failure.repeat)[1:], "--json", "again.json"]) == 1
    (again,) = read_json("again.json")["results"]
    assert (again["case"], again["scores"]["dq"]) == (failure.case, failure.verdict.scores["dq"]._asdict())


def test_a_function_with_no_importable_name_gets_a_python_call_to_repeat():
    def mine(q, k, v, causal):
        return models.flash_attn_func(q, k, v, causal, fault="top-left"), "an LSE"

    (failure,) = stress.run(mine, only="shapes/unequal/one-query", seed=3).failures
    assert failure.repeat == "warploom.stress.run(mine, only='shapes/unequal/one-query', seed=3)"
    (named,) = stress.run(models.flash_attn_func, only="shapes/packed/empty-sides").results
    assert (named.implementation, named.verdict.status) == (MODEL, "passed")


def test_a_function_that_cannot_reach_a_child_process_skips_only_those_cases():
    lock = threading.Lock()

    def locked(*operands, **options):
        with lock:
            return models.flash_attn_func(*operands, **options)

    here, there = stress.run(
        locked, only=["shapes/grouped-heads", "hangs/keyless-tiles"], device="cpu"
    ).results
    assert here.verdict.status == "passed"
    assert "cannot be sent to a child process" in there.verdict.skipped


def test_a_module_in_the_current_folder_is_found():
    Path("my_own_kernel.py").write_text("from tests.stress.models import flash_attn_func as attend\n")
    assert command("--impl my_own_kernel:attend --only values/ties/full/64") == 0


def test_nan_is_null_in_the_json_and_a_cell_in_the_heat_map():
    cases = "--only shapes/unequal memory/new-buffers/keyless-rows"
    assert command(f"--impl {MODEL},fault=keyless-nan {cases} --json nan.json --heatmap nan.svg") == 1
    assert read_json("nan.json")["results"][2]["scores"]["out"]["error"] is None
    assert "NaN" in Path("nan.svg").read_text()


def test_list_prints_the_selected_names(capsys):
    assert command("--list --only 'values/sink-*/causal/1'") == 0
    assert capsys.readouterr().out.split() == ["values/sink-12/causal/1", "values/sink-16/causal/1"]


def test_only_takes_any_start_of_a_name_that_is_no_whole_part(capsys):
    assert command("--list --lengths 1 127 --only values/sink values/ties/full/1") == 0
    names = capsys.readouterr().out.split()
    assert {name.split("/")[1] for name in names} == {"sink-12", "sink-16", "ties"}
    assert [name for name in names if "ties" in name] == ["values/ties/full/1"]


@pytest.mark.parametrize(
    ("words", "hint"),
    [("", "--impl default tests a plain call"), ("--impl default --budget 1e-6", "usual flash backward")],
)
def test_the_report_says_what_precise_has_to_do_with_it(words, hint, capsys):
    command(f"--only values/sink-12/causal/63 {words}")
    assert hint in capsys.readouterr().out


def test_values_that_overflow_fp16_are_skipped():
    (result,) = stress.run(MODEL, only="values/huge-logits/full/1", dtype="float16").results
    assert result.verdict.skipped == "the values do not fit in float16"


@pytest.mark.parametrize("name", ["layers.safetensors", "layers.pt"])
def test_each_layer_of_a_file_is_a_case(name):
    content = tensors("kv-offset-16", "layer10.", heads=4, kv_heads=2) | tensors("normal", "layer2.")
    content["layer2.dO"] = content.pop("layer2.d_out")
    content = {key: x.float().transpose(1, 2).contiguous() for key, x in content.items()}
    (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(content, name)
    settings = {"layout": "bhld", "causal": True, "softmax_scale": 0.1}
    report = stress.run(MODEL, FAULTY, inputs=Path(name), **settings)
    assert [each.case for each in report.results] == ["captured/layer2", "captured/layer10"] * 2
    assert report.failures == report.results[3:]
    assert cli.main([*shlex.split(report.failures[0].repeat)[1:], "--json", "again.json"]) == 1
    assert read_json("again.json")["settings"].items() >= settings.items()


def test_a_nested_dict_and_a_narrower_v_are_taken():
    layer = tensors()
    torch.save({"block": layer | {name: layer[name][..., :32] for name in ("v", "d_out")}}, "nested.pt")
    (result,) = stress.run(MODEL, inputs="nested.pt").results
    assert (result.case, result.verdict.status) == ("captured/block", "passed")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"q": x["q"], "k": x["k"], "value": x["v"]}, "lacks v, d_out; it holds q, k, value"),
        (lambda x: {}, "lacks q, k, v, d_out; it holds nothing"),
        (lambda x: x | {"dO": x["q"]}, "two tensors for d_out"),
        (
            lambda x: x | {"k": x["k"][0]},
            "k must be (batch, length, heads, dim) and not empty, not (70, 2, 64)",
        ),
        (lambda x: x | {"k": x["k"][..., :32]}, "k (1, 70, 2, 32) must have the batch and dim of q"),
        (lambda x: x | {"q": x["q"][:, :, :1]}, "k (1, 70, 2, 64) must have a number of heads that divides"),
        (lambda x: x | {"v": x["v"][:, :9]}, "v (1, 9, 2, 64) must have the batch, length and heads of k"),
        (lambda x: x | {"d_out": x["q"][:, :9]}, "d_out (1, 9, 2, 64) must have the batch, length and heads"),
        (lambda x: x | {"v": x["v"].int()}, "v must be a floating-point tensor, not torch.int32"),
        (lambda x: x | {"q": x["q"] / 0}, "q has values that are not finite"),
        (lambda x: list(x.values()), "holds a list, not a dict"),
        (lambda x: x | {"config": argparse.Namespace()}, "not a torch file of plain tensors"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_tensor(change, message, capsys):
    torch.save(change(tensors()), "bad.pt")
    assert command("--inputs bad.pt") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--impl flash", "'flash' is neither module:function nor one of precise, default, sdpa"),
        ("--impl no_such_module:f", "No module named 'no_such_module'"),
        ("--impl warploom:nothing", "has no attribute 'nothing'"),
        ("--impl warploom:__version__", "is a str, not a function"),
        ("--impl sdpa,fast", "'fast' is not of the form option=value"),
        ("--only valve", "only: no case matches 'valve'"),
        ("--lengths 64 -1", "lengths must be"),
        ("--dim 8", "dim must be an int of at least 16"),
        ("--heads 3 --kv-heads 2", "kv_heads must be a divisor of heads (3)"),
        ("--budget 1", "budget must be a fraction"),
        ("--timeout nan", "timeout must be"),
        ("--device tpu", "device must be cpu, cuda or cuda:N"),
        ("--device cuda:99", "device must be one that torch sees"),
        ("--causal", "causal describes the tensors of an inputs file"),
        ("--inputs junk.safetensors --dim 32", "dim has no effect with inputs"),
        ("--inputs absent.pt", "there is no file absent.pt"),
        ("--inputs junk.safetensors", "junk.safetensors cannot be read"),
        ("--inputs junk.safetensors --json junk.safetensors", "would overwrite the inputs file"),
        ("--json no/folder.json", "json: no/folder.json must name a file in a folder that exists"),
        ("--heatmap map.txt", "heatmap: map.txt must end in an image format"),
    ],
)
def test_a_bad_argument_is_named_before_any_case_runs(words, message, capsys):
    Path("junk.safetensors").write_text("junk")
    assert command(words) == 2
    printed, (complaint,) = (text.splitlines() for text in capsys.readouterr())
    assert message in complaint
    assert not printed
    assert Path("junk.safetensors").read_text() == "junk"


def test_a_missing_extra_is_named_before_any_case_runs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert command("--heatmap map.png") == 2
    assert "a heat map needs matplotlib: run `pip install matplotlib`" in capsys.readouterr().err


def test_python_callers_get_the_name_of_a_bad_argument():
    with pytest.raises(TypeError, match="no setting 'head_dim'"):
        stress.run(head_dim=64)
    with pytest.raises(TypeError, match="an implementation is a name, a function or"):
        stress.run(3)
