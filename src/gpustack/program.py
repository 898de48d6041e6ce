"""The compiled program, which the compiler hands to the runtime: GPU jobs, and where their tensors lie."""

from enum import Enum
from typing import NamedTuple

from gpuspec.size_table import TableLayout


class Region(Enum):
    """A part of a program's memory. The runtime makes one GPU allocation for each."""

    WEIGHTS = "weights"  # and what the set-up jobs compute from them
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    ARENA = "arena"  # intermediate tensors
    STATUS = "status"  # the 32-bit flag that a shader sets at a bad index, and any size table


class Place(NamedTuple):
    """A range of bytes in a region."""

    region: Region
    offset: int
    size: int


class PlacedTensor(NamedTuple):
    """A weight, an input or an output. Its bytes are little-endian and contiguous in C order.

    If its shape varies, `shape` has one axis, of the most elements that it can have.
    """

    place: Place
    dtype: str
    shape: tuple[int, ...]


class PlacedTable(NamedTuple):
    """A program's size table."""

    place: Place
    layout: TableLayout


class GpuJob(NamedTuple):
    """One run of a shader, with the places of the buffers that it reads and writes."""

    label: str  # the operators that it computes, such as "Conv+Relu"
    code: bytes  # an encoded `gpuspec.shaders.Shader`
    buffers: tuple[Place, ...]  # its buffer table


class Program(NamedTuple):
    """A model compiled for a GPU with one particular id and number of cores."""

    gpu_id: int
    cores: int
    region_sizes: dict[Region, int]  # of every region; a size may be 0
    weights: tuple[PlacedTensor, ...]
    inputs: tuple[PlacedTensor, ...]
    outputs: tuple[PlacedTensor, ...]
    jobs: tuple[GpuJob, ...]  # run in each inference
    setup_jobs: tuple[GpuJob, ...] = ()  # run once, on the weights, whose places they may reuse
    # The job at which each entry point starts. Entry point 0 starts at 0 and is omitted.
    entries: tuple[int, ...] = ()
    size_table: PlacedTable | None = None
