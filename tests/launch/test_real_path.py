"""Our host code, linking, loading and the DSL's own runtime, on the mock. Any build of torch will do."""

import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.dropin.inputs import run_python
from tests.dropin.test_devices import PACKED
from warploom import cli
from warploom.interface import targets
from warploom.native import driver, gpu, link
from warploom.native.binary import Binary
from warploom.store import cache

PASSES = "forward", "backward"
PROGRAM = """
import sys, tvm_ffi, mock_launches
from tests.dropin.test_devices import PACKED
case = PACKED.case([20, 50], [30, 70])
with mock_launches.cpu_tensors_on_the_gpu(), tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), 2):
    case.judge(case.attend(), case.expected())
    print(*{(each.kernel, each.stream) for each in mock_launches.log if each.launch.mma_flops}, sep="\\n")
    print("cutlass" in sys.modules)
    for code in 700, 35:
        mock_launches.sticky_error.value = code
        try:
            case.attend()
        except RuntimeError as error:
            print(error)
        import cutlass.cutlass_dsl.tvm_ffi_provider  # which changes the class of the error
    mock_launches.sticky_error.value = 0
"""


def test_both_passes_launch_through_the_dsls_runtime_and_a_failure_is_named(arch, on_the_mock):
    specs = [PACKED.spec(kind, arch) for kind in PASSES]
    for spec in specs:
        cache.get(spec)
    *ran, compiled, fault, old = run_python("-c", PROGRAM, **on_the_mock, MOCK_GPUS=arch[2:]).splitlines()
    assert (set(ran), compiled) == ({str((spec.name, 2)) for spec in specs}, "False")
    assert f"{specs[0].name}: cudaErrorIllegalAddress (CUDA error 700). An earlier kernel" in fault
    assert f"{specs[0].name}: cudaErrorInsufficientDriver (CUDA error 35). Update the NVIDIA driver" in old


@pytest.mark.parametrize("kind", PASSES)
def test_host_code_runs_on_any_cpu(arch, kind, tmp_path):
    (tmp_path / "host.o").write_bytes(cache.get(PACKED.spec(kind, arch)).host_code)
    listing = subprocess.run(
        ["objdump", "-d", tmp_path / "host.o"], capture_output=True, text=True, check=True
    )
    assert "__tvm_ffi_entry" in listing.stdout
    if platform.machine() == "x86_64":
        assert not re.findall(r"%[yz]mm\d+|\t(?:v[a-z]+|s[ah][lr]x|mulx|andn) ", listing.stdout)


def test_a_library_is_never_mapped_from_the_temporary_folder():
    """Where that is mounted noexec, such a mapping fails."""

    def mapped():
        return {
            line.split(maxsplit=5)[5]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "r-xp" in line and "/" in line
        }

    binary = cache.get(PACKED.spec("forward", "sm90"))
    before, loaded = mapped(), link.load(binary.host_code, driver.runtime_library())
    assert loaded.entry
    assert "/memfd:warploom (deleted)" in mapped()
    assert not [path for path in mapped() - before if "warploom-" in path]


@pytest.mark.parametrize(("version", "flavour"), [(None, 13), ((14, 0), 13), ((13, 0), 13), ((12, 4), 12)])
def test_the_runtime_follows_the_driver(version, flavour, monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: version)
    assert (driver.flavour(), driver.runtime_library().parts[-3]) == (flavour, f"cu{flavour}")


def test_a_driver_that_is_too_old_is_told_what_to_do(monkeypatch):
    binary = cache.get(PACKED.spec("forward", "sm90"))
    monkeypatch.setattr(driver, "version", lambda: (12, 8))
    with pytest.raises(
        RuntimeError, match=r"CUDA 12\.8, and this build of it needs CUDA 13.*580.*precompile"
    ):
        gpu.load(binary, "it")
    monkeypatch.setattr(driver, "version", lambda: (11, 8))
    with pytest.raises(RuntimeError, match=r"supports CUDA 11\.8.*update the driver to release 525"):
        gpu.load(binary)


@pytest.mark.parametrize(("isa", "cuda"), [("8.8", 12), ("9.4", 13)])
def test_the_ptx_version_says_which_driver_a_kernel_needs(isa, cuda):
    ptx = f"// Cuda compilation tools, release 13.4, V13.4.59\n\n.version {isa}\n.target sm_90a\n"
    assert Binary(b"", ptx, b"").cuda == cuda


@pytest.mark.wide
def test_a_cuda_12_driver_gets_kernels_and_a_cache_entry_of_its_own(on_the_mock, tmp_path):
    spec = PACKED.spec("forward", "sm90")
    program = """
import mock_launches, warploom
from tests.dropin.test_devices import PACKED
from warploom.store import cache
case, spec = PACKED.case([20, 50], [30, 70]), PACKED.spec("forward", "sm90")
with mock_launches.cpu_tensors_on_the_gpu():
    case.judge_forward(*warploom.flash_attn_forward(*case[:3], **case.options), case.expected())
print(cache.get(spec).cuda, cache.tools()["CUDA"], cache.entry_path(spec).name)
"""
    printed = run_python("-c", program, **on_the_mock, MOCK_DRIVER=12080, WARPLOOM_CACHE_DIR=tmp_path)
    *versions, entry = printed.split()
    assert versions == ["12", "12"]
    assert entry != cache.entry_path(spec).name


@pytest.mark.parametrize(
    ("variables", "version", "expected"),
    [
        ({"CC": " "}, (13, 1), [r"driver +supports CUDA 13\.1", r"C compiler +/\S+cc\n"]),
        ({"CC": "absent"}, (11, 4), ["update the driver to release 525", "found no `absent`: install gcc"]),
        ({"CC": "cc '"}, None, ["driver +none", "which is no command"]),
    ],
)
def test_info_shows_the_driver_and_the_c_compiler(variables, version, expected, monkeypatch, capsys):
    monkeypatch.setenv("CC", variables["CC"])
    monkeypatch.setattr(driver, "version", lambda: version)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(targets, "gpus", lambda: {0: targets.Target("sm90", 132, None)})
    assert cli.main(["info"]) == (variables["CC"] != " ")
    printed = capsys.readouterr().out
    assert all(re.search(each, printed) for each in expected), printed


@pytest.mark.wide
def test_smollm2_trains_and_generates(machine, on_the_mock):
    """On a GPU if there is one, which may be the mock's, or else with CPU tensors on the mock."""
    variables = {} if machine.device.type == "cuda" else {**on_the_mock, "MOCK_GPUS": machine.arch[2:]}
    printed = run_python("-m", "tests.launch.smollm", machine.device, machine.arch, **variables)
    assert printed.splitlines()[-1] == "The capital of France is Paris."
