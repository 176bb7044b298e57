"""What this machine has, of all that a kernel needs."""

import platform
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch

import warploom
from warploom.interface import targets
from warploom.native import driver, link

_OLDEST_CUDA = 12  # that the DSL and a supported torch are built for


class Fact(NamedTuple):
    label: str
    text: str
    sound: bool = True  # if not, no kernel can be launched, and the text says what to do


def facts() -> Iterator[Fact]:
    yield Fact("warploom", warploom.__version__)
    yield Fact("python", f"{platform.python_version()} on {platform.machine()}")
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    yield Fact("torch", f"{torch.__version__}, {built_for}")
    for name in "nvidia-cutlass-dsl", "apache-tvm-ffi", "transformers":
        yield Fact(name, installed(name) or "not installed")
    yield _asked("driver", _driver)
    yield _asked("DSL runtime", lambda: str(driver.runtime_library()))
    yield _asked("C compiler", lambda: shlex.join(link.working_compiler()))
    for index in range(torch.cuda.device_count()):
        yield _asked(f"device cuda:{index}", partial(_device, index))
    if not torch.cuda.device_count():
        yield Fact("device", "no GPU that torch can use" if driver.version() else "no GPU")


def installed(distribution: str) -> str | None:
    """Its version."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _asked(label: str, ask: Callable[[], str]) -> Fact:
    try:
        return Fact(label, ask())
    except RuntimeError as error:
        return Fact(label, str(error), sound=False)


def _driver() -> str:
    if (found := driver.version()) is None:
        return "none"
    if torch.version.cuda and not driver.runs(needed := int(torch.version.cuda.split(".")[0])):
        remedy = f", or install a build of torch for CUDA {found[0]}" if found[0] >= _OLDEST_CUDA else ""
        raise RuntimeError(driver.too_old(needed, "this build of torch") + remedy)
    return f"supports CUDA {found[0]}.{found[1]}"


def _device(index: int) -> str:
    target = targets.target_of_gpu(index)
    kernels = f"{target.arch}, {target.sm_count} SMs" if target else "no kernels, so calls go to torch's"
    return f"{torch.cuda.get_device_name(index)}: {kernels}"
