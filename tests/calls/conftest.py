"""Where these tests run. They are of the host's code, so one architecture stands for both."""

from contextlib import nullcontext

import pytest

import warploom


@pytest.fixture(params=["reference", "sm90"])
def place(request):
    """The reference path, or an emulator that the test must reach."""
    with nullcontext() if request.param == "reference" else warploom.emulate(request.param) as device:
        yield device
    assert device is None or device.launches
