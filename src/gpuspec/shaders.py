"""Defines the shader format, which stands in for Mali's instruction set.

The compiler writes shaders, and the simulator's engines run them. A shader has an optional *main op*
(convolution, matrix product, reduction, window, scan, sort, gather, scatter or packing), which reads the
`operands`. Its *epilogue*, the field `program`, is an elementwise program whose last value is stored to the
output. Tensors are given as strided views. A view names an entry of its job's buffer table, so a shader holds
no address.

Recordings store shaders: add operations and fields with defaults, and never change one's meaning.
"""

import math
from typing import Literal

import msgspec

MAGIC = b"SHD\x01"
MAX_SIZE = 1 << 16
MAX_RANK = 12

_FEW_TAPS = 9
_FEW_POSITIONS = 256

Shape = tuple[int, ...]
ReductionOp = Literal["sum", "max", "min", "prod", "argmax", "argmin"]
ScatterOp = Literal["set", "sum", "max", "min", "prod"]
ITEM_SIZES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "float16": 2,
    "float32": 4,
    "float64": 8,
}


class _Encoded(msgspec.Struct, array_like=True, frozen=True):
    """A struct that is stored as an array, so the order of its fields is part of the format."""


class View(_Encoded, frozen=True):
    """A tensor inside one of the job's buffers.

    Offset and strides count elements; a stride of 0 broadcasts.
    """

    buffer: int
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


class Geometry(_Encoded, frozen=True):
    """The way in which a window slides over the axes after the first two. The output's shape says how far."""

    size: Shape
    strides: Shape
    dilations: Shape
    pads_before: Shape

    def is_wide(self, positions: Shape) -> bool:
        """Returns whether the window has many taps and few positions, as in the gradient of a filter."""
        return (
            math.prod(self.size) > max(math.prod(positions), _FEW_TAPS)
            and math.prod(positions) <= _FEW_POSITIONS
        )


class Convolution(_Encoded, tag=1, frozen=True):
    """A convolution of images [N, C, ...] with filters [M, C / groups, ...].

    If `packed` is set, the filters are the output of a `Pack` with the same `tile` and `keeps_taps`.
    """

    geometry: Geometry
    groups: int
    packed: bool = False
    tile: int = 0
    keeps_taps: bool = False


class MatrixProduct(_Encoded, tag=2, frozen=True):
    """A product of matrices [..., M, K] and [..., K, N].

    If `packed` is set, the second operand is the output of a `Pack` of filters [N, K].
    """

    packed: bool = False


class Reduction(_Encoded, tag=3, frozen=True):
    """A reduction over `axes`, which stay in the output with size 1.

    `argmax` and `argmin` take one axis, and return the first of equal values.
    """

    op: ReductionOp
    axes: Shape


class Window(_Encoded, tag=4, frozen=True):
    """A pooling: the sum or maximum over a sliding window. Padding never contributes."""

    op: Literal["sum", "max"]
    geometry: Geometry


class Gather(_Encoded, tag=5, frozen=True):
    """A look-up of whole slices along `axis`, like ONNX's Gather.

    The operands are the data, the indices, and a flag that is set to 1 if an index had to be clamped.
    """

    axis: int


class Pick(_Encoded, tag=6, frozen=True):
    """A look-up of single elements, like ONNX's GatherElements.

    The operands are those of `Gather`. Each index replaces the coordinate along `axis` of its own position.
    """

    axis: int


class Scatter(_Encoded, tag=7, frozen=True):
    """A copy of the data with updates combined into it by `op`, like ONNX's ScatterElements.

    The operands are those of `Pick`, and then the updates. Each update goes where `Pick` would read.
    """

    op: ScatterOp
    axis: int


class Scan(_Encoded, tag=8, frozen=True):
    """A running sum or product along `axis`. Each total includes its own element."""

    op: Literal["sum", "prod"]
    axis: int


class Sort(_Encoded, tag=9, frozen=True):
    """A stable sort along `axis`.

    It yields the indices of the first elements, as many as the output holds.
    """

    axis: int
    descending: bool


class Pack(_Encoded, tag=10, frozen=True):
    """A rearrangement of filters [M, C, ...] into the layout of `gpuspec.filter_packing`."""

    groups: int = 1
    tile: int = 0
    keeps_taps: bool = False


Indexing = Gather | Pick | Scatter  # these set a flag, their third operand, at a bad index
MainOp = Convolution | MatrixProduct | Reduction | Window | Indexing | Scan | Sort | Pack


class Instruction(_Encoded, frozen=True):
    """One step of the epilogue. It computes a `dtype` value from the earlier steps numbered in `args`.

    Four operations take no argument: `head` is the main op's result, `load` reads input view number
    `immediate`, `constant` is `immediate`, and `index` is the element's coordinate along axis `immediate`.
    """

    op: str
    dtype: str
    args: Shape = ()
    immediate: int | float = 0


class Shader(_Encoded, frozen=True):
    """The code of one compute job, compiled for one GPU id and number of cores."""

    gpu_id: int
    cores: int  # the work is divided among exactly this many
    main_op: MainOp | None
    operands: tuple[View, ...]
    inputs: tuple[View, ...]
    program: tuple[Instruction, ...]
    output: View


_decoder = msgspec.msgpack.Decoder(Shader)


def encode(shader: Shader) -> bytes:
    return MAGIC + msgspec.msgpack.encode(shader)


def decode(code: bytes) -> Shader:
    """Returns the shader that `code` encodes. Raises ValueError if it is not one."""
    if not code.startswith(MAGIC):
        raise ValueError("not a shader")
    return _decoder.decode(code[len(MAGIC) :])
