"""`warploom stress --inputs` shows what it assumed, names what it skipped, and clears only what it tested."""

import errno
import json
import shlex
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import safetensors.torch
import torch

from tests.stress.test_command import MODEL, command, in_a_new_folder, tensors  # noqa: F401
from warploom import cli, stress
from warploom.stress import tensor_file

CLEARED = "do not need precise=True"
EASY, HARD = tensors(), tensors("sink-16")


@pytest.fixture
def run(capsys):
    def run(content, words=""):
        torch.save(content, "step.pt")
        return command(f"--inputs step.pt {words}"), *capsys.readouterr()

    return run


def each(change, content=EASY):
    return {name: change(x) for name, x in content.items()}


def test_the_report_shows_what_was_assumed(run):
    status, printed, _ = run(each(torch.Tensor.float, tensors(heads=4, kv_heads=2)), "--json out.json")
    assert status == 0
    assert (
        "(batch, length, heads, dim) (--layout blhd) in bfloat16, cast from float32, with no mask" in printed
    )
    assert "batch 1, 70 queries, 70 keys, 4 heads on 2 key heads, dim 64, scale 0.125" in printed
    assert CLEARED in printed
    assert json.loads(Path("out.json").read_text())["reading"]["sizes"]["captured/tensors"]["queries"] == 70


def test_heads_first_is_ambiguous_until_the_layout_is_given(run):
    swapped = each(lambda x: x.transpose(1, 2), HARD)
    status, _, complaint = run(swapped)
    assert status == 2
    assert "reads it as 2 tokens of 70 heads: give --layout bhld" in complaint
    assert "--layout blhd for (batch, length, heads, dim)" in complaint
    status, printed, _ = run(swapped, "--layout bhld")
    assert (status, "need precise=True to be" in printed) == (1, True)
    (result,) = stress.run(MODEL, inputs="step.pt", layout="blhd").results
    assert cli.main(shlex.split(result.repeat)[1:]) == int(bool(result.verdict.findings))


def test_tensors_that_no_kernel_takes_are_no_failure(run):
    status, printed, complaint = run(each(lambda x: x.repeat(1, 1, 1, 9)), "--emulate sm90")
    assert (status, "FAILED" in printed, CLEARED in printed) == (2, False, False)
    assert "no sm90 kernel takes this call" in complaint
    assert command("--dim 520 --emulate sm90 --only values/normal --lengths 0 5") == 2


def test_shapes_that_fit_one_layout_are_not_ambiguous(run):
    few_queries = {name: x[:, :1] if name in ("q", "d_out") else x for name, x in EASY.items()}
    assert run(few_queries)[0] == 0
    assert "the shapes fit --layout bhld" in run(each(lambda x: x.transpose(1, 2), few_queries))[2]


@pytest.mark.parametrize(
    ("content", "case"),
    [
        ({"first": EASY} | {f"later_{name}": x for name, x in HARD.items()}, "later"),
        ({"first": EASY, "later": [HARD]}, "later.0"),
        ((EASY, HARD), "1"),
        ({"a/b": EASY, "a.b": HARD}, "a.b"),
    ],
)
def test_every_set_in_a_file_is_read(run, content, case):
    status, printed, _ = run(content)
    assert status == 1
    assert f"FAILED default: captured/{case}\n" in printed
    assert "default: 1 " in printed


def test_what_was_not_read_is_named_and_not_cleared(run):
    others = {"cu_seqlens_q": torch.zeros(2), "next.query": HARD["q"], "half_k": HARD["k"], "ids": [1, 2]}
    status, printed, _ = run(EASY | others)
    assert status == 0
    assert "d_out: cu_seqlens_q, next.query, ids, half_k" in printed
    assert CLEARED not in printed


def test_a_zero_d_out_clears_nothing(run):
    idle = EASY | {"d_out": 0 * EASY["d_out"]}
    assert "every d_out in step.pt is all zeros" in run(idle)[2]
    printed = run({"a": EASY, "b": idle})[1]
    assert "d_out is all zeros: captured/b" in printed
    assert CLEARED not in printed


def test_a_file_in_fp16_is_judged_in_fp16():
    safetensors.torch.save_file(each(lambda x: x.half().contiguous()), "A.SAFETENSORS")
    assert stress.run(MODEL, inputs="A.SAFETENSORS").settings.dtype == "float16"
    assert stress.run(MODEL, inputs="A.SAFETENSORS", dtype="bfloat16").settings.dtype == "bfloat16"


def holding_itself():
    content = dict(EASY)
    return content | {"loop": content.setdefault("loop", content)}


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (EASY | {"d_out": EASY["d_out"].float() * 1e-9}, "--dtype float16", "d_out is too small for float16"),
        (EASY | {"v": EASY["v"].half()}, "", "both bfloat16 and float16"),
        (each(lambda x: x.to("meta")), "", "q is a meta tensor"),
        (each(torch.Tensor.to_sparse), "", "q must be a dense tensor"),
        (each(lambda x: x.expand(10**7, -1, -1, -1)), "", "the limit is 16 GiB"),
        ({"a.q": EASY["q"], "a": EASY}, "", "two tensors for q"),
        (holding_itself(), "", "holds itself"),
        (EASY, "--impl broken:attend", "SyntaxError"),
    ],
)
def test_what_cannot_be_judged_gets_a_message_and_status_2(run, content, words, message):
    Path("broken.py").write_text("def attend(")
    status, printed, complaint = run(content, words)
    assert (status, printed) == (2, "")
    assert message in complaint


def test_a_file_over_the_limit_is_refused_unread(capsys, monkeypatch):
    with Path("huge.pt").open("wb") as file:
        file.truncate(tensor_file.MOST_BYTES + 2**30)
    assert command("--inputs huge.pt") == 2
    assert "holds 17.0 GiB, and the limit is 16 GiB" in capsys.readouterr().err
    monkeypatch.setattr(tensor_file, "MOST_BYTES", 2**16)
    with zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", bytes(2**17))
    assert command("--inputs packed.pt") == 2
    assert "the limit is" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["warploom.stress.scoring.baselines", "warploom.flash_attn_func"])
def test_running_out_of_memory_is_no_failed_test(run, monkeypatch, where):
    monkeypatch.setattr(where, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    status, printed, complaint = run(EASY)
    assert status == 2
    assert "ran out of memory" in complaint
    assert CLEARED not in printed


def test_a_run_in_which_every_case_is_skipped_does_not_pass(capsys):
    assert command("--only values/huge-logits/full/1 --dtype float16") == 2
    assert "every case was skipped because the values do not fit" in capsys.readouterr().err


def test_a_full_disk_is_named_and_the_old_file_stays(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", full)
    status, printed, complaint = run(EASY, "--json out.json")
    assert (status, Path("out.json").read_text()) == (2, "old")
    assert "json: out.json cannot be written: No space left" in complaint
    assert CLEARED in printed


def test_a_format_that_needs_tex_is_refused_before_the_run(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, printed, complaint = run(EASY, "--heatmap map.pgf")
    assert (status, printed) == (2, "")
    assert "heatmap: map.pgf cannot be drawn" in complaint


def test_names_stay_text(run):
    name, shown = "a$b_$c [red]\x1b[2J\x00\n", r"a$b_$c [red]\x1b[2J\x00\n"
    status, printed, progress = run({name: HARD, "\x1b]0;": 1}, "--heatmap map.svg")
    assert status == 1
    assert "\x1b" not in printed + progress
    assert shown in printed
    ElementTree.parse("map.svg")
    assert shown in Path("map.svg").read_text()
    repeat = next(line for line in printed.splitlines() if line.startswith("  warploom stress"))
    assert cli.main(shlex.split(repeat)[1:]) == 1
    assert shown in run({name: {"q": EASY["q"]}})[2]
