"""The driver's ioctl numbers and argument structures, which `gpustack.runtime` uses.

This file mirrors uapi.h, and the two must change together.
"""

from ctypes import Structure, c_uint32, c_uint64, sizeof
from enum import IntFlag


class MemoryFlag(IntFlag):
    """What an allocation is for, which decides how the driver maps it."""

    DATA = 0
    CODE = 1
    COMMANDS = 2


class Properties(Structure):
    """The result of GET_PROPS. `shader_present` has a bit for each shader core."""

    _fields_ = (("shader_present", c_uint64), ("gpu_id", c_uint32), ("mmu_features", c_uint32))


class AllocateRequest(Structure):
    """The argument of MEM_ALLOC. The driver fills in the GPU's virtual address and the physical one."""

    _fields_ = (("size", c_uint64), ("flags", c_uint64), ("gpu_address", c_uint64), ("dma_address", c_uint64))


class ReleaseRequest(Structure):
    """The argument of MEM_FREE."""

    _fields_ = (("gpu_address", c_uint64),)


class SubmitRequest(Structure):
    """The argument of SUBMIT: the GPU address of a job chain. The driver fills in how the chain ended."""

    _fields_ = (
        ("first_job", c_uint64),
        ("fault_address", c_uint64),
        ("fault_status", c_uint32),
        ("status", c_uint32),
    )


_WRITE, _READ = 1, 2


def _ioctl_number(direction: int, number: int, argument: type[Structure]) -> int:
    """Encodes an ioctl number as Linux's _IOC macro does."""
    return (direction << 30) | (sizeof(argument) << 16) | (ord("M") << 8) | number


GET_PROPS = _ioctl_number(_READ, 0, Properties)
MEM_ALLOC = _ioctl_number(_READ | _WRITE, 1, AllocateRequest)
MEM_FREE = _ioctl_number(_WRITE, 2, ReleaseRequest)
SUBMIT = _ioctl_number(_READ | _WRITE, 3, SubmitRequest)
