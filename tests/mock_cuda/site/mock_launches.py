"""Runs the launches that reach the mock on the emulator, which fails as a GPU would."""

import ctypes
import signal
import threading
import traceback
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from warploom.emulator import Deadlock, Device, Launch, program, runtime
from warploom.interface import targets
from warploom.native import gpu

ILLEGAL_ADDRESS = 700
mock = ctypes.CDLL("libcuda.so.1")
sticky_error = ctypes.c_int.in_dll(mock, "mock_sticky_error")
_capture = ctypes.c_ulonglong.in_dll(mock, "mock_capture")
_graphs, _call = defaultdict(list), threading.local()


class Record(NamedTuple):
    kernel: str  # the name of its spec
    launch: Launch
    device: int
    stream: int


log = []


def is_capturing():
    return bool(_capture.value)


def now_or_at_replay(work):
    _graphs[_capture.value].append(work) if is_capturing() else work()


@ctypes.CFUNCTYPE(None, ctypes.c_ulonglong)
def _on_replay(graph):
    with torch.utils._python_dispatch._disable_current_modes():
        for work in _graphs[graph]:
            work()


@ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.POINTER(runtime._Config), ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)),
    *(ctypes.c_void_p, ctypes.c_int),
)
def _on_launch(config, name, shared_opt_in, parameters, cubin, index):
    with _as_on_a_gpu():
        binary = _call.binary
        assert ctypes.string_at(cubin, len(binary.cubin)) == binary.cubin, "the host code has another cubin"
        runtime._caller.binary, runtime._caller.programs = binary, program.load(binary.ptx)
        request = runtime._request(config.contents, name.decode(), shared_opt_in, parameters)
        log.append(Record(_call.name, request.launch, index, config.contents.stream or 0))
        if index not in _call.devices:
            lenient = _call.name.startswith("FlashAttention")  # it breaks the letter of the ISA
            _call.devices[index] = Device(f"sm{mock.mock_capability(index)}", allow_warnings=lenient)
        now_or_at_replay(_as_on_a_gpu()(partial(_call.devices[index].run, *request, _call.extents)))
    return 0


@contextmanager
def _as_on_a_gpu():
    """A deadlock hangs. Any other fault shows at a later call, and at all that follow."""
    try:
        yield
    except Deadlock:
        while True:
            signal.pause()
    except BaseException:
        traceback.print_exc()
        sticky_error.value = ILLEGAL_ADDRESS


def extent(x):
    last = sum((side - 1) * step for side, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + ((last + 1) * x.itemsize if x.numel() else 0)


def _load(real_load, binary, name):
    """The emulator also needs a kernel's PTX, and the memory that it may touch."""
    function = real_load(binary, name)

    def call(*arguments):
        tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(x)]
        _call.binary, _call.name, _call.extents, _call.devices = binary, name, list(map(extent, tensors)), {}
        function(
            *(runtime.as_device_tensor(x)[0] if torch.is_tensor(x) and x.is_cpu else x for x in arguments)
        )

    return call


@contextmanager
def cpu_tensors_on_the_gpu():
    """For a CPU build of torch: its tensors get a GPU's own target."""
    token = targets._emulated.set(
        targets.Target(f"sm{mock.mock_capability(0)}", 2, targets._gpu_function, True)
    )
    try:
        yield
    finally:
        targets._emulated.reset(token)
    assert not sticky_error.value


def start():
    for name, hook in ("mock_on_launch", _on_launch), ("mock_on_replay", _on_replay):
        ctypes.c_void_p.in_dll(mock, name).value = ctypes.cast(hook, ctypes.c_void_p).value
    gpu.load = partial(_load, gpu.load)
