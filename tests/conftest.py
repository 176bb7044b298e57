"""The architectures that every kernel test runs on."""

import os
from pathlib import Path

import pytest

# The tests are of the shipped tiles, whatever this user has tuned.
os.environ["WARPLOOM_TUNING"] = str(Path(__file__).with_name("empty_tuning.json"))

pytest.register_assert_rewrite("tests.kernels.cases", "tests.kernels.machine", "tests.serving.caches")

from tests.kernels.machine import Machine  # noqa: E402

ARCHITECTURES = ["sm90", "sm100"]


@pytest.fixture(params=ARCHITECTURES)
def arch(request):
    return request.param


@pytest.fixture
def machine(arch):
    """A GPU of the architecture if one is present, or else the emulator."""
    return Machine.best(arch)


@pytest.fixture
def emulator(arch):
    """For the checks that only the emulator can make."""
    return Machine(arch)
