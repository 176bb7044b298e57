"""`warploom run`."""

import json
import sys
from multiprocessing import spawn

import pytest

from tests.dropin.inputs import run_python
from warploom import cli, usage
from warploom.compat import _install

REPORT = """
import importlib.util, json, sys
from flash_attn import flash_attn_func
import beside
found = importlib.util.find_spec("flash_attn_interface") is not None
print(json.dumps([__name__, sys.argv[1:], flash_attn_func.__module__, found]))
sys.exit(3)
"""
WORKERS = """
import multiprocessing, sys, torch
from flash_attn import flash_attn_func

def work(folder):
    x = torch.ones(1, 2, 1, 8)
    with open(f"{folder}/log", "a") as log:
        print(flash_attn_func.__module__, flash_attn_func(x, x, x).mean().item(), file=log)

if __name__ == "__main__":
    work(sys.argv[1])
    if "--spawn" in sys.argv:
        worker = multiprocessing.get_context("spawn").Process(target=work, args=sys.argv[1:2])
        worker.start()
        worker.join()
"""


@pytest.fixture
def project(tmp_path, monkeypatch, own_imports):
    """A folder with a program, and a process that is put back afterwards."""
    (tmp_path / "app.py").write_text(REPORT)
    (tmp_path / "beside.py").touch()
    monkeypatch.chdir(tmp_path)
    for owner, name in (sys, "path"), (sys, "argv"):
        monkeypatch.setattr(owner, name, list(getattr(owner, name)))
    monkeypatch.setattr(spawn, "get_preparation_data", spawn.get_preparation_data)
    yield tmp_path
    sys.modules.pop("beside", None)


@pytest.mark.parametrize(
    ("line", "arguments", "has_fa3"),
    [
        ("app.py", "", True),
        ("--as fa2 app.py fa3 --as fa3 -m x --help", "fa3 --as fa3 -m x --help", False),
        ("--as fa2 fa3 -m app -h -- a", "-h -- a", True),
        ("--as fa3 --as=fa2 -- app.py a -- b", "a -- b", True),
    ],
)
def test_the_program_gets_warploom_and_its_own_arguments(line, arguments, has_fa3, project, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["run", *line.split()])
    assert stopped.value.code == 3
    name, given, source, found = json.loads(capsys.readouterr().out)
    assert (name, given, found) == ("__main__", arguments.split(), has_fa3)
    assert source.startswith("warploom.compat")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give a script"),
        ("--as fa2", "give a script"),
        ("-m", "give a script"),
        ("--as fa5 app.py", "--as: invalid choice: 'fa5'"),
        ("lost.py", "there is no file 'lost.py'"),
        ("-m lost.app", "there is no module 'lost.app'"),
        ("-m .app", "not a module's full name"),
        ("torchrun app.py", "torchrun ... -m warploom run"),
        ("-m torch.distributed.run app.py", "workers would run without warploom"),
    ],
)
def test_a_bad_line_is_named(line, message, project, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["run", *line.split()])
    assert message in f"{stopped.value}{capsys.readouterr().err}"


def test_every_peer_is_offered():
    assert list(usage.program.PEERS) == list(_install.PEERS)


@pytest.mark.wide
@pytest.mark.parametrize("launcher", ["torchrun", "multiprocessing"])
def test_workers_get_warploom_too(launcher, tmp_path):
    (script := tmp_path / "train.py").write_text(WORKERS)
    command = ["-m", "warploom", "run", "--as", "fa2", str(script), str(tmp_path)]
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    torchrun += " --local-addr 127.0.0.1"
    run_python(*([*torchrun.split(), *command] if launcher == "torchrun" else [*command, "--spawn"]))
    assert (tmp_path / "log").read_text().splitlines() == ["warploom.compat.fa2 1.0"] * 2
