"""Runs compiled kernels on a CPU, and checks their synchronisation. It knows PTX and nothing of attention."""

from warploom.emulator.device import Device
from warploom.emulator.errors import (
    Deadlock,
    EmulatorError,
    Hazard,
    IllegalInstruction,
    LaunchError,
    MemoryFault,
    Unsupported,
)
from warploom.emulator.launch import Launch

__all__ = [
    "Deadlock",
    "Device",
    "EmulatorError",
    "Hazard",
    "IllegalInstruction",
    "Launch",
    "LaunchError",
    "MemoryFault",
    "Unsupported",
]
