"""The kernel cache. Except in the last tests, a quick stand-in takes the compiler's place."""

import multiprocessing
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.kernels.cases import SHIFTED
from warploom import kernels
from warploom.kernels.spec import Config, KernelSpec
from warploom.native import driver, gpu
from warploom.native.binary import Binary
from warploom.store import cache

SPEC = KernelSpec("forward", "sm90", "bfloat16", 64, 64, Config(128, 128, 2))
BINARY = Binary(b"host code" * 9, "the PTX" * 9, b"the cubin" * 9)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache. Returns a function that counts the compiles, in all processes."""
    log = tmp_path / "log"
    log.touch()

    def compile_slowly(spec):
        with log.open("a") as file:
            file.write(".")
        time.sleep(0.1)
        return BINARY

    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(cache, "_compile", compile_slowly)
    yield lambda: len(log.read_text())
    cache._toolchain.cache_clear()


def get_as_a_new_process(spec=SPEC):
    cache._in_memory.clear()
    return cache.get(spec)


def fresh_key():
    cache._toolchain.cache_clear()
    return cache.entry_path(SPEC)


def test_memory_and_then_disk_spare_the_compiler(compiles):
    assert cache.get(SPEC) is cache.get(SPEC)
    assert get_as_a_new_process() == BINARY
    assert compiles() == 1


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("WARPLOOM_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "warploom"


def test_every_field_of_the_spec_is_in_the_key():
    others = {"kind": "backward", "arch": "sm100", "dtype": "float16", "qk_dim": 96, "v_dim": 96}
    others |= {"config": Config(128, 128, 3), "mask": "causal", "revision": 0}
    specs = [SPEC, *(SPEC._replace(**{field: others.get(field, True)}) for field in SPEC._fields)]
    assert len({cache.entry_path(spec).stem.rpartition("-")[2] for spec in specs}) == len(specs)


@pytest.mark.usefixtures("compiles")
def test_the_source_the_versions_and_the_options_are_in_the_key(monkeypatch, tmp_path):
    keys = [fresh_key()]
    copy = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "kernels")
    monkeypatch.setattr(kernels, "__file__", str(copy / "__init__.py"))
    assert fresh_key() == keys[0]
    for name in "compiler.py", "common/mask.py", "hopper/mma.py", "hopper/new/deep.py", "new/file.py":
        (copy / name).parent.mkdir(exist_ok=True)
        with (copy / name).open("a") as file:
            file.write("\n")
        keys.append(fresh_key())
    monkeypatch.setattr(cache, "OPTIONS", cache.OPTIONS[:-1])
    keys.append(fresh_key())
    monkeypatch.setenv("CUTE_DSL_ENABLE_ASSERTIONS", "1")
    keys.append(fresh_key())
    monkeypatch.setattr(cache.metadata, "version", lambda _: "0.1")
    keys.append(fresh_key())
    monkeypatch.setattr(driver, "version", lambda: (12, 8))  # which gets the DSL's other flavour
    keys.append(fresh_key())
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-30], lambda x: x[:40] + b"????" + x[44:]])
def test_a_damaged_entry_is_rebuilt(compiles, damage):
    cache.get(SPEC)
    path = cache.entry_path(SPEC)
    path.write_bytes(damage(path.read_bytes()))
    assert get_as_a_new_process() == get_as_a_new_process() == BINARY
    assert compiles() == 2


@pytest.mark.usefixtures("compiles")
def test_no_flipped_bit_gives_wrong_code():
    cache.get(SPEC)
    path = cache.entry_path(SPEC)
    sound = path.read_bytes()
    for position in range(len(sound)):
        for bit in range(8):
            path.write_bytes(sound[:position] + bytes([sound[position] ^ 1 << bit]) + sound[position + 1 :])
            assert cache._read(path) in (None, BINARY)


def _get_together(start):
    start.wait()
    sys.exit(cache.get(SPEC) != BINARY)


def test_many_processes_compile_once(compiles):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(6)
    processes = [context.Process(target=_get_together, args=(start,), daemon=True) for _ in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 6
    assert compiles() == 1


def test_many_threads_compile_once(compiles):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cache.get, [SPEC] * 4)) == {BINARY}
    assert compiles() == 1


@pytest.mark.parametrize("blocked", ["folder", "entry"])
def test_a_cache_that_cannot_be_written_warns_and_still_gives_the_kernel(compiles, blocked):
    # Permissions would not stop root.
    if blocked == "folder":
        cache.folder().touch()
    else:
        cache.entry_path(SPEC).mkdir(parents=True)
    with pytest.warns(RuntimeWarning, match="cannot write its kernel cache.*WARPLOOM_CACHE_DIR"):
        assert cache.get(SPEC) == cache.get(SPEC) == BINARY
    assert compiles() == 1


def test_a_warm_cache_runs_kernels_without_importing_the_dsl(arch):
    cache.get(SHIFTED.spec("forward", arch))
    program = f"""
import sys, torch, warploom
q, k = (torch.ones(1, length, 1, 64).bfloat16() for length in (1, 2))
with warploom.emulate({arch!r}) as device:
    assert warploom.flash_attn_func(q, k, k, causal=True).equal(q)
assert device.launches[-1].mma_flops and "cutlass" not in sys.modules
"""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_a_kernel_links_against_the_real_runtime(arch, kind):
    """Loading resolves every symbol. The host code then checks its arguments before it needs a driver."""
    function = gpu.load(cache.get(SHIFTED.spec(kind, arch)))
    with pytest.raises(TypeError, match=r"Expects \d+ parameters"):
        function(torch.zeros(1))
