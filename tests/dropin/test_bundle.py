"""`warploom precompile`, bundles and `warploom info`."""

import json
import multiprocessing
import os
import platform
import re
import signal
import sys
import warnings
import zipfile
from pathlib import Path

import pytest
import torch

import warploom
from tests.dropin.inputs import run_python
from tests.dropin.test_devices import DENSE, PACKED
from tests.kernels.cases import SHARED
from tests.serving.caches import FP8, Step
from warploom import cli
from warploom.commands import precompile
from warploom.core import signature
from warploom.core.arguments import make_problem
from warploom.interface import dispatch, notices, targets
from warploom.interface.specs import default_kernel
from warploom.kernels.spec import Config, KernelSpec, most_blocks, plan_ints
from warploom.native.binary import Binary
from warploom.store import bundle, cache

ARCH = targets.ARCHITECTURES[0]
SPEC = DENSE.spec("forward", ARCH)
FORK = multiprocessing.get_context("fork")


def stand_in(spec):
    return Binary(repr(spec).encode() * 99, spec.name, b"cubin")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """An empty cache and a quick compiler. Returns a function that lists what all processes have compiled."""
    log = tmp_path / "log"
    log.touch()

    def compile_and_log(spec):
        with log.open("a") as file:
            file.write(f"{spec.name}\n")
        return stand_in(spec)

    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(cache, "_compile", compile_and_log)
    return lambda: sorted(log.read_text().split())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where this process will look for its bundle."""
    monkeypatch.setenv("WARPLOOM_BUNDLE", str(tmp_path / "bundle"))
    bundle.active.cache_clear()
    yield tmp_path / "bundle"
    bundle.active.cache_clear()


def command(text, *more):
    return cli.main([*text.split(), *map(str, more)])


def edit_manifest(folder, change):
    manifest = json.loads((folder / bundle.MANIFEST).read_text())
    change(manifest)
    (folder / bundle.MANIFEST).write_text(json.dumps(manifest))


def test_a_bundle_runs_without_the_compiler(arch, tmp_path):
    folder = tmp_path / "bundle"
    assert command(f"precompile --arch {arch} --dims 64 --layouts packed --jobs 1 --bundle", folder) == 0
    program = f"""
import sys
sys.modules["cutlass"] = None
from tests.dropin.test_devices import PACKED
from tests.kernels.machine import Machine
from warploom.interface import targets
from warploom.native import gpu
PACKED.case([20, 50], [30, 70]).check(Machine({arch!r}))
assert gpu.load(targets.compiled(PACKED.spec("backward", {arch!r})))
compiling = "cutlass", "warploom.kernels.co", "warploom.store.cache"
print([name for name, module in sys.modules.items() if module and name.startswith(compiling)])
"""
    loaded = run_python("-c", program, WARPLOOM_BUNDLE=folder, WARPLOOM_CACHE_DIR=tmp_path / "unused")
    assert loaded.strip() == "[]"
    assert not (tmp_path / "unused").exists()


def test_twenty_packed_calls_compile_once(emulator, tmp_path, monkeypatch):
    specs = [PACKED.spec(kind, emulator.arch) for kind in ("forward", "backward")]
    binaries, compiles = {spec: cache.get(spec) for spec in specs}, []
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(cache, "_compile", lambda spec: compiles.append(spec) or binaries[spec])
    with emulator.running():
        for length in range(1, 21):
            hints = {"max_seqlen_q": torch.tensor(length), "max_seqlen_k": torch.tensor(3 * length)}
            PACKED.case([length], [3 * length], heads=1).attend(**hints)
    assert compiles == specs


def _fill_the_cache(specs, start):
    start.wait()
    sys.exit(any(cache.get(spec) != stand_in(spec) for spec in specs))


def _stall_in_a_write(spec, writing):
    write = Path.write_bytes

    def write_and_stall(path, content):
        write(path, content[: len(content) // 2])
        writing.set()
        signal.pause()

    Path.write_bytes = write_and_stall
    cache.get(spec)


def test_eight_processes_fill_one_cache_while_a_writer_is_killed(compiled):
    specs = [variant.spec("forward", ARCH) for variant in SHARED[:8]]
    writing, start = FORK.Event(), FORK.Barrier(9)
    victim = FORK.Process(target=_stall_in_a_write, args=(specs[0], writing), daemon=True)
    victim.start()
    assert writing.wait(60)
    assert [path.stat().st_size > 0 for path in cache.folder().glob("*.partial")] == [True]
    workers = [
        FORK.Process(target=_fill_the_cache, args=(specs[n:] + specs[:n], start), daemon=True)
        for n in range(8)
    ]
    for worker in workers:
        worker.start()
    start.wait(60)
    victim.kill()  # it holds the lock that the others need
    for process in victim, *workers:
        process.join(60)
    assert [each.exitcode for each in (victim, *workers)] == [-signal.SIGKILL] + [0] * 8
    assert [cache.get(spec) for spec in specs] == list(map(stand_in, specs))
    assert compiled() == sorted(spec.name for spec in [specs[0], *specs])
    assert not list(cache.folder().glob("*.partial"))


def test_precompile_builds_what_calls_ask_for_and_only_once(arch, compiled, capsys):
    text = (
        f"precompile --arch {arch} --jobs 1 --dims 32 64 64/128 96 128 192/128 256 --dtypes bfloat16 float16"
    )
    text += " --masks full causal window --features softcap alibi top-left unusual-scale deterministic"
    text += " short"
    assert command(text) == 0
    built = compiled()
    assert f"[{len(built)}/{len(built)}]" in capsys.readouterr().out
    assert {each.spec(kind, arch).name for each in SHARED for kind in ("forward", "backward")} <= set(built)
    assert command(text) == 0
    assert compiled() == built
    assert "0 were compiled" in capsys.readouterr().out


@pytest.mark.wide
def test_precompile_in_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(cache, "_compile", None)  # so only other processes can compile
    assert (
        command(f"precompile --arch {ARCH} --dims 64 --layouts dense packed --passes forward --jobs 2") == 0
    )
    assert all(f"sm_{ARCH[2:]}a" in cache.get(each.spec("forward", ARCH)).ptx for each in (DENSE, PACKED))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dims 520", "from 1 to 512"),
        ("--dims 64/64/64", "192/128"),
        ("--jobs 0", "positive"),
        ("--arch sm80", "invalid choice"),
        ("", "give --arch"),
        (f"--arch {ARCH} --bundle {__file__}", "File exists"),
    ],
)
def test_precompile_names_a_bad_argument(arguments, message, compiled, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit) as stopped:
        command(f"precompile {arguments}")
    assert message in f"{stopped.value}{capsys.readouterr().err}"
    assert not compiled()


def test_a_bundle_grows_and_a_kernel_that_it_lacks_is_an_error(compiled, folder):
    specs = [SPEC, SPEC._replace(ragged=True), SPEC._replace(dtype="float16")]
    for chosen in specs[:1], specs[1:2], specs[:1]:
        precompile.build(chosen, folder)
    assert len(bundle.active().manifest["kernels"]) == len(list(folder.glob("*.zip"))) == 2
    assert [targets.compiled(spec) for spec in specs[:2]] == list(map(stand_in, specs[:2]))
    with pytest.raises(RuntimeError, match=f"has no kernel {specs[2].name}.*warploom precompile"):
        targets.compiled(specs[2])
    assert len(compiled()) == 2


@pytest.mark.filterwarnings("ignore:the bundle")
def test_a_later_release_opens_format_1_and_keeps_its_tiles(folder):
    """The manifest is spelt out, with the fields of the first release: it must never be edited to pass."""
    bundle.add(folder, {SPEC: stand_in(SPEC)}, {})
    (file,) = folder.glob("*.zip")
    assert zipfile.ZipFile(file).namelist() == ["host.o", "device.ptx", "device.cubin"]
    spec = {"kind": "forward", "arch": ARCH, "dtype": "bfloat16", "qk_dim": 64, "v_dim": 64, "mask": "causal"}
    spec["config"] = {"tile_q": 64, "tile_k": 16, "stages": 1}
    entry = {
        "file": file.name,
        "sha256": bundle.hashlib.sha256(file.read_bytes()).hexdigest(),
        "built_with": {},
    }
    unknown = {**spec, "qk_dim": 128, "a_later_option": True}
    kernels = [{**entry, "spec": {**spec, "a_later_option": False}}, {**entry, "spec": unknown}]
    manifest = {
        "format": 1,
        "convention": bundle.CONVENTION,
        "machine": platform.machine(),
        "kernels": kernels,
    }
    (folder / "bundle.json").write_text(json.dumps(manifest))

    chosen = DENSE.spec("forward", ARCH)
    assert chosen == KernelSpec("forward", ARCH, "bfloat16", 64, 64, Config(64, 16, 1), "causal", revision=0)
    assert targets.compiled(chosen) == stand_in(SPEC)
    assert len(bundle.active().entries) == 1


def test_the_convention_changes_with_the_kernels_arguments(monkeypatch):
    """If this fails, bundles that exist would be called wrongly: raise CONVENTION, and record the new one."""
    calls = []

    def record(*arguments):
        calls.append(
            " ".join(
                "x".join(map(str, x.shape)) + str(x.dtype)[6] if torch.is_tensor(x) else str(x)
                for x in arguments
            )
        )

    kernel_for, target = dispatch.kernel_for, targets.Target(ARCH, 7, lambda _: record)
    monkeypatch.setattr(dispatch, "target_of", lambda _: target)
    old = {"config": Config(16, 32, 2), "revision": 0}
    monkeypatch.setattr(
        dispatch, "kernel_for", lambda first, *a: kernel_for(first.older(), *a)._replace(**old)
    )
    DENSE._replace(mask="full").case(40, 50).attend()
    PACKED._replace(alibi=True, softcap=True, deterministic=True).case([9, 31], [50, 0], sinks=True).attend()
    DENSE._replace(precise=True).case(40, 40).attend()
    step = Step.normal(1, [40, 7], cache=FP8)
    step.attend(*step.paged(16), num_splits=2)
    assert (bundle.CONVENTION, plan_ints(most_blocks(100, 3, 16))) == (1, 96)
    assert calls == Path(__file__).with_name("convention_1.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": bundle.FORMAT + 1}, f"has format {bundle.FORMAT + 1}"),
        (
            {"convention": 0},
            f"by convention 0, and this release passes them by convention {bundle.CONVENTION}",
        ),
        ({"machine": "riscv64"}, "host code for riscv64"),
        ({"kernels": [{}]}, "damaged bundle.json"),
    ],
)
def test_a_mismatch_is_refused_by_calls_by_info_and_by_precompile(compiled, folder, change, message, capsys):
    bundle.add(folder, {SPEC: stand_in(SPEC)}, {})
    edit_manifest(folder, lambda manifest: manifest.update(change))
    with warploom.emulate(ARCH), pytest.raises(RuntimeError, match=f"{message}.*warploom precompile"):
        DENSE.case(8, 8).attend()
    assert command("info") == 1
    assert message in capsys.readouterr().out
    with pytest.raises(SystemExit, match=message):
        command(f"precompile --arch {ARCH} --bundle", folder)
    assert not compiled()


def test_a_missing_or_damaged_file_is_named(folder):
    with pytest.raises(RuntimeError, match="is no bundle"):
        targets.compiled(SPEC)
    bundle.add(folder, {SPEC: stand_in(SPEC)}, {})
    (file,) = folder.glob("*.zip")
    os.truncate(file, 100)
    with pytest.raises(RuntimeError, match=f"damaged {file.name}"):
        targets.compiled(SPEC)
    file.unlink()
    with pytest.raises(RuntimeError, match=f"lost {file.name}"):
        targets.compiled(SPEC)


def test_info_says_where_each_kernel_would_come_from(compiled, folder, capsys, monkeypatch):
    def info():
        bundle.active.cache_clear()
        assert command(f"info --arch {ARCH} --dims 64 --layouts dense") == 0
        return capsys.readouterr().out

    precompile.build([SPEC], folder)
    printed = info()
    assert all(
        text in printed
        for text in (torch.__version__, f"{cache.folder()}: 1 entries", f"{folder}: 1 kernels")
    )
    assert f"{SPEC.name}: from the bundle" in printed
    assert "causal: an error, since the bundle lacks it" in printed
    monkeypatch.delenv("WARPLOOM_BUNDLE")
    printed = info()
    assert f"{SPEC.name}: from the cache" in printed
    assert "causal: compiled at its first call" in printed
    assert compiled() == [SPEC.name]


@pytest.mark.parametrize("damage", ["lost", "damaged"])
def test_info_fails_on_a_broken_bundle_whatever_it_lists(folder, damage, capsys):
    bundle.add(folder, {SPEC: stand_in(SPEC)}, {})
    edit_manifest(folder, lambda manifest: manifest["kernels"][0].pop("built_with"))
    assert command("info") == 0
    (file,) = folder.glob("*.zip")
    file.unlink() if damage == "lost" else os.truncate(file, 100)
    for text in "info", f"info --arch {ARCH} --dims 64 --layouts dense":
        bundle.active.cache_clear()
        assert command(text) == 1
        printed = capsys.readouterr().out
        assert f"{damage} {file.name}" in printed
        assert "from the bundle" not in printed


def test_a_cut_cache_entry_is_not_counted_on(compiled, capsys):
    precompile.build([SPEC])
    os.truncate(cache.entry_path(SPEC), 100)
    (cache.folder() / "dangling.zip").symlink_to("nowhere")
    assert command(f"info --arch {ARCH} --dims 64 --layouts dense") == 0
    assert f"{SPEC.name}: compiled at its first call" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:warploom cannot write")
def test_precompile_fails_on_a_full_disk(compiled):
    cache.folder().mkdir()
    cache.entry_path(SPEC).with_suffix(".partial").symlink_to("/dev/full")
    with pytest.raises(SystemExit, match="1 of 2 kernels could not be written"):
        command(f"precompile --arch {ARCH} --dims 64 --layouts dense --passes forward")


def test_a_huge_manifest_is_refused_unread(folder):
    folder.mkdir()
    with (folder / bundle.MANIFEST).open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(RuntimeError, match="larger than the limit of 32 MiB"):
        bundle.active()


@pytest.mark.parametrize(("page_size", "rows", "columns"), [(16, 16, 1), (16, 16, 3), (0, 512, 1)])
def test_precompile_covers_a_table_of_any_width(arch, page_size, rows, columns, compiled):
    """`cache_batch_idx` becomes a table of one column."""
    assert command(f"precompile --arch {arch} --jobs 1 --passes forward --page-sizes {page_size}") == 0
    q, pages = torch.zeros(1, 1, 1, 128).bfloat16(), torch.zeros(4, rows, 1, 128).bfloat16()
    table = torch.zeros(1, columns, dtype=torch.int32)
    with warploom.emulate(arch):
        assert (
            warploom.explain(q, pages, pages, page_table=table, num_splits=0, causal=True).kernel
            in compiled()
        )


def test_a_bundle_holds_several_configs_and_calls_get_the_first(folder):
    specs = [SPEC._replace(config=config) for config in (Config(64, 64, 2), Config(128, 128, 2))]
    bundle.add(folder, {spec: stand_in(spec) for spec in specs}, {})
    q = torch.zeros(1, 8, 1, 64).bfloat16()
    with warploom.emulate(ARCH):
        chosen = [
            warploom.explain(q, q, q, causal=True, config=each).kernel for each in (None, specs[1].config)
        ]
    assert chosen == [spec.name for spec in specs]
    assert [targets.compiled(spec) for spec in specs] == list(map(stand_in, specs))


@pytest.mark.parametrize(
    ("len_k", "options", "fault"),
    [
        (8, {"window_size": (3, 0)}, None),
        (20, {"causal": True}, None),
        (20, {"window_size": (3, 0)}, "memory that no row sees"),
        (20, {"causal": True, "bottom_right": False}, "memory that no row sees"),
        (8, {"learnable_sink": torch.zeros(1)}, "if one is beyond"),
    ],
)
@pytest.mark.parametrize("revision", [0, 1])
def test_an_old_kernel_that_may_be_wrong_for_a_call_warns_once(
    len_k, options, fault, revision, folder, monkeypatch
):
    monkeypatch.setattr(notices, "_warned", set())
    q, k = (torch.zeros(1, rows, 1, 64).bfloat16() for rows in (8, len_k))
    spec = default_kernel(signature.signature_of(make_problem(q, k, k, **options)), "forward", ARCH)._replace(
        revision=revision
    )
    bundle.add(folder, {spec: stand_in(spec)}, {})
    with warploom.emulate(ARCH), warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            warploom.explain(q, k, k, **options)
    assert len(caught) == bool(fault and not revision)
    assert all(re.search(f"{fault}.*warploom precompile --bundle", str(each.message)) for each in caught)


@pytest.mark.filterwarnings("ignore:the bundle")
def test_the_passes_of_a_precise_call_with_a_sink_come_from_one_revision(folder):
    q, options = torch.zeros(1, 8, 1, 64).bfloat16(), {"precise": True, "learnable_sink": torch.zeros(1)}
    problem = make_problem(q, q, q, **options)
    specs = [default_kernel(signature.signature_of(problem), kind, ARCH) for kind in ("forward", "backward")]
    bundle.add(folder, {specs[0]: stand_in(SPEC), specs[1]._replace(revision=0): stand_in(SPEC)}, {})
    with warploom.emulate(ARCH), pytest.raises(RuntimeError, match="from two releases"):
        warploom.explain(q, q, q, **options)


def test_precompile_fails_if_it_leaves_a_bundle_broken(compiled, folder):
    precompile.build([SPEC], folder)
    (file,) = folder.glob("*.zip")
    file.unlink()
    with pytest.raises(SystemExit, match=f"2 kernels were added, but .* has lost {file.name}"):
        command(f"precompile --arch {ARCH} --layouts dense --passes forward --bundle", folder)
    assert (
        command(f"precompile --arch {ARCH} --dims 64 --layouts dense --passes forward --bundle", folder) == 0
    )


def test_info_fails_if_every_kernel_is_from_a_later_release(folder, capsys):
    bundle.add(folder, {SPEC._replace(revision=SPEC.revision + 1): stand_in(SPEC)}, {})
    assert command("info") == 1
    assert "0 kernels and 1 of a later release" in capsys.readouterr().out
