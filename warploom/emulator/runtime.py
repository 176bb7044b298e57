"""Runs a kernel's generated host code against a stand-in runtime, and catches what it launches."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tvm_ffi

from warploom.emulator.errors import Unsupported
from warploom.emulator.launch import Launch
from warploom.emulator.program import Program
from warploom.native import cubin, link
from warploom.native.binary import Binary

_CLUSTER_SHAPE, _PROGRAMMATIC_SERIALIZATION = 4, 6
_IGNORED_ATTRIBUTES = {0: "ignore", 5: "cluster scheduling policy", 8: "priority"}
_COOPERATIVE = 2
_DLPACK_CUDA = 2


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    """cudaLaunchConfig_t."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("dynamic_shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int),
        ("device_id", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Request(NamedTuple):
    launch: Launch
    program: Program
    parameters: bytes


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_caller = threading.local()


def as_device_tensor(tensor: Any) -> tuple[Any, tuple[int, int]]:
    """A view of a CPU tensor that claims to be on a GPU, and the range of addresses that it spans."""
    capsule = (tensor.detach() if hasattr(tensor, "detach") else tensor).__dlpack__()
    header = _capsule_pointer(capsule, b"dltensor").contents
    header.device_type, header.device_id = _DLPACK_CUDA, 0
    start, shape = header.data + header.byte_offset, header.shape[: header.ndim]
    last = sum((side - 1) * stride for side, stride in zip(shape, header.strides[: header.ndim], strict=True))
    size = (last + 1) * header.bits * header.lanes // 8 if all(shape) else 0
    return tvm_ffi.from_dlpack(capsule), (start, start + size)


@ctypes.CFUNCTYPE(  # type: ignore[untyped-decorator]
    ctypes.c_int, ctypes.POINTER(_Config), ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
)
def _on_launch(config: Any, name: bytes, shared_opt_in: int, pointers: Any) -> int:
    # An exception cannot cross the host code, so it waits in the list.
    try:
        _caller.caught.append(_request(config.contents, name.decode(), shared_opt_in, pointers))
    except BaseException as error:
        _caller.caught.append(error)
    return 0


def _request(config: _Config, name: str, shared_opt_in: int, pointers: Any) -> Request:
    binary, program = _caller.binary, _caller.programs[name]
    launch = Launch(name, binary.ptx, binary.cubin, tuple(config.grid), tuple(config.block))
    launch.registers = cubin.resources(binary.cubin)[name].registers
    launch.dynamic_shared_bytes, launch.shared_opt_in = config.dynamic_shared_bytes, shared_opt_in
    launch.cluster = (*program.kernel.directives.get("reqnctapercluster", ()), 1, 1, 1)[:3]
    for attribute in config.attributes[: config.attribute_count]:
        if attribute.id == _CLUSTER_SHAPE:
            launch.cluster = tuple(attribute.value[:3])
        elif attribute.id == _PROGRAMMATIC_SERIALIZATION:
            launch.overlaps_previous = bool(attribute.value[0])
        elif attribute.id not in _IGNORED_ATTRIBUTES and (attribute.id, attribute.value[0]) != (
            _COOPERATIVE,
            0,
        ):
            raise Unsupported(f"the launch attribute {attribute.id} is not modelled")
    parameters = bytearray(program.kernel.parameter_bytes)
    for index, (offset, size) in enumerate(program.kernel.parameters.values()):
        parameters[offset : offset + size] = ctypes.string_at(pointers[index], size)
    return Request(launch, program, bytes(parameters))


@cache
def _host_function(host_code: bytes) -> Callable[..., None]:
    entry, symbols = link.load(host_code, Path(__file__).with_name("runtime.c"))
    hook = ctypes.c_void_p.in_dll(symbols, "warploom_on_launch")
    hook.value = ctypes.cast(_on_launch, ctypes.c_void_p).value
    return entry


def catch_launches(binary: Binary, programs: dict[str, Program], arguments: Sequence[Any]) -> list[Request]:
    """Call the host code, and return its launches without running them."""
    _caller.binary, _caller.programs, _caller.caught = binary, programs, []
    _host_function(binary.host_code)(*arguments)
    for caught in _caller.caught:
        if isinstance(caught, BaseException):
            raise caught
    return list(_caller.caught)
