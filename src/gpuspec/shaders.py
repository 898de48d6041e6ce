"""The shader format, which stands in for Mali's instruction set.

A shader is an optional *head* (convolution, matrix product, reduction, window, scan, sort, gather,
scatter or packing) over strided views, and then an elementwise *program* whose last value is stored to the
output view. A view names an entry of its job's buffer table, so a shader holds no address.

Recordings store shaders: add operations and fields with defaults, and never change one's meaning.
"""

import math
from typing import Literal

import msgspec

MAGIC = b"SHD\x01"
MAX_SIZE = 1 << 16
MAX_RANK = 12

_FEW_TAPS, _FEW_POSITIONS = 9, 256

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
    pass


class View(_Encoded, frozen=True):
    """The offset and strides count elements. A stride of 0 broadcasts."""

    buffer: int
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


class Geometry(_Encoded, frozen=True):
    """How a window slides over the axes after the first two. The output's shape says how far."""

    size: Shape
    strides: Shape
    dilations: Shape
    pads_before: Shape

    def is_wide(self, positions: Shape) -> bool:
        """Whether it has many taps and few positions, as the gradient of a convolution's filters does."""
        return (
            math.prod(self.size) > max(math.prod(positions), _FEW_TAPS)
            and math.prod(positions) <= _FEW_POSITIONS
        )


class Convolution(_Encoded, tag=1, frozen=True):
    """Operands: images [N, C, ...] and filters [M, C / groups, ...], or those as `Pack` leaves them."""

    geometry: Geometry
    groups: int
    packed: bool = False
    tile: int = 0
    keeps_taps: bool = False


class MatrixProduct(_Encoded, tag=2, frozen=True):
    """Operands: [..., M, K] and [..., K, N], or for the second a packing of filters [N, K]."""

    packed: bool = False


class Reduction(_Encoded, tag=3, frozen=True):
    """Reduced axes stay, with size 1. The two `arg` kinds take one axis, and find the first best."""

    op: ReductionOp
    axes: Shape


class Window(_Encoded, tag=4, frozen=True):
    """Padding never contributes."""

    op: Literal["sum", "max"]
    geometry: Geometry


class Gather(_Encoded, tag=5, frozen=True):
    """Operands: data, indices, and a flag that is set to 1 if an index had to be clamped."""

    axis: int


class Pick(_Encoded, tag=6, frozen=True):
    """Operands as for `Gather`, but each index replaces one coordinate of its own position."""

    axis: int


class Scatter(_Encoded, tag=7, frozen=True):
    """A copy of the data, with a fourth operand's elements combined into it where `Pick` would look."""

    op: ScatterOp
    axis: int


class Scan(_Encoded, tag=8, frozen=True):
    """Running totals, each including its own element."""

    op: Literal["sum", "prod"]
    axis: int


class Sort(_Encoded, tag=9, frozen=True):
    """The positions of the first elements in order, as many as the output holds. Ties keep their order."""

    axis: int
    descending: bool


class Pack(_Encoded, tag=10, frozen=True):
    """Operand: filters [M, C, ...]. See `gpuspec.filter_packing`."""

    groups: int = 1
    tile: int = 0
    keeps_taps: bool = False


Indexing = Gather | Pick | Scatter  # these write to their third operand
MainOp = Convolution | MatrixProduct | Reduction | Window | Indexing | Scan | Sort | Pack


class Instruction(_Encoded, frozen=True):
    """Yields one value of `dtype` from earlier instructions' values, numbered in `args`.

    Four operations take no argument: `head` is the head's result, `load` reads input view number
    `immediate`, `constant` is `immediate`, and `index` counts along axis `immediate`.
    """

    op: str
    dtype: str
    args: Shape = ()
    immediate: int | float = 0


class Shader(_Encoded, frozen=True):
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
    """Raises ValueError if `code` is no shader."""
    if not code.startswith(MAGIC):
        raise ValueError("not a shader")
    return _decoder.decode(code[len(MAGIC) :])
