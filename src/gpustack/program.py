"""What the compiler hands to the runtime: shaders, and where their tensors lie."""

from enum import Enum
from typing import NamedTuple


class Region(Enum):
    """Each is one GPU allocation."""

    WEIGHTS = "weights"  # and what the set-up makes of them
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    ARENA = "arena"  # intermediate tensors
    STATUS = "status"  # one 32-bit flag, which a kernel sets when it has clamped a bad index


class Place(NamedTuple):
    region: Region
    offset: int
    size: int


class PlacedTensor(NamedTuple):
    """A weight, an input or an output: little-endian and contiguous in C order."""

    place: Place
    dtype: str
    shape: tuple[int, ...]


class GpuJob(NamedTuple):
    label: str  # the operators that it computes, such as "Conv+Relu"
    code: bytes  # an encoded `gpuspec.shaders.Shader`
    buffers: tuple[Place, ...]  # its buffer table


class Program(NamedTuple):
    gpu_id: int
    cores: int
    region_sizes: dict[Region, int]  # of every region; a size may be 0
    weights: tuple[PlacedTensor, ...]
    inputs: tuple[PlacedTensor, ...]
    outputs: tuple[PlacedTensor, ...]
    jobs: tuple[GpuJob, ...]  # for each inference
    setup_jobs: tuple[GpuJob, ...] = ()  # once, on the weights, whose places they may reuse
    entries: tuple[int, ...] = ()  # the first job of each entry but the first
