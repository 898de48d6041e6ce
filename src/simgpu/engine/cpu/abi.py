"""The ctypes mirrors of the structures and enumerations in `kernels/job.h`, which explains their fields.

The cpu engine's planner fills these in, and the C reads them. The two files must agree field for field. A
kernel that has a planner of its own keeps its structure's mirror there.
"""

from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple

from gpuspec.sizes import SizeVaries
from simgpu.engine.cpu.template import drafted

MAX_AXES = 12
MAX_VALUES = 64
MAX_STEPS = 2 * MAX_VALUES
SPATIAL = 3
# `enum type`, `enum op` and `enum combine`. Shaders store the op MAIN_OP under the name "head".
TYPES = {"float32": 0, "int32": 0, "bool": 1, "int8": 2, "uint8": 3, "int64": 4, "float16": 5, "bfloat16": 6}
FLOAT_TYPES = ("float32", "float16", "bfloat16")  # those that the C computes with, in single precision
OPS = (
    *("head", "load", "constant"),
    *("add", "sub", "mul", "div", "max", "min", "fmax", "pow", "equal", "less", "less_equal"),
    *("add int32", "sub int32", "mul int32", "where"),
    *("neg", "abs", "sqrt", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "tanh", "erf"),
    *("from int32", "to int32", "to int8", "to uint8", "to float16", "to bfloat16"),
    *("quantise", "saturate", "dequantise", "scale int32"),
)
COMBINATIONS = ("sum", "max", "min", "weighted sum")
# `enum wide_type` and `enum wide_op`.
WIDE_TYPES = ("bool", "int32", "int64", *FLOAT_TYPES)
WIDE_OPS = (
    *("load", "constant", "where", "cast"),
    *("add", "sub", "mul", "div", "mod", "fmod", "max", "min", "neg", "abs"),
    *("equal", "less", "less_equal", "and", "or", "xor", "not", "floor", "ceil", "sqrt", "log"),
)

ByAxis = c_int64 * MAX_AXES


def int64_fields(names: str) -> list[tuple[str, Any]]:
    """Returns a ctypes field of type int64 for each of the space-separated names."""
    return [(name, c_int64) for name in names.split()]


class CStructure(Structure):
    """A structure whose fields may be given sizes that vary, while a template is being drafted."""

    def __init__(self, *fields: Any, **named: Any) -> None:
        try:
            super().__init__(*fields, **named)
        except (SizeVaries, TypeError, RuntimeError):  # ctypes wraps the error of an array's item.
            convert = drafted().with_placeholders
            super().__init__(*convert(fields), **{name: convert(value) for name, value in named.items()})


class CKind(IntEnum):
    """The kernel that runs a job."""

    ELEMENTWISE = 0
    WINDOW = 1
    CONVOLUTION = 2
    PACKING = 3
    PRODUCT = 4
    REDUCTION = 5
    LOOKUP = 6
    CORRELATION = 7
    WIDE_PROGRAM = 8
    RECURRENCE = 9
    INTEGER_PRODUCT = 10
    BLOCK_PRODUCT = 11
    BLOCK_LOOKUP = 12
    ATTENTION = 13
    SAMPLE = 14
    SCATTER = 15
    TRANSPOSED_BLOCK_PRODUCT = 16


class MainOpPlan(NamedTuple):
    """A main op as the C takes it: the kernel, and the structure that describes its work."""

    kind: CKind
    fields: Structure
    column_axis: int | None  # the result's axis that vectors run along; None lets the caller choose


class CView(CStructure):
    """A strided tensor with the shape of a job's results."""

    _fields_ = (("data", c_void_p), *int64_fields("type column_step"), ("row_steps", ByAxis))


class CInstruction(CStructure):
    """One operation of an epilogue."""

    _fields_ = (("op", c_int32), ("target", c_int32), ("args", c_int32 * 3), ("constant", c_float))


class CFastPath(CStructure):
    """The parts of an epilogue that only adds a bias and a residual, and clamps."""

    _fields_ = (("applies", c_int64), *((name, c_void_p) for name in ("bias", "residual", "low", "high")))


class CEpilogue(CStructure):
    """The shape of a job's results, its elementwise program, and the views that this reads and writes."""

    _fields_ = (
        *int64_fields("rows columns axes"),
        ("sizes", ByAxis),
        ("output", CView),
        ("inputs", POINTER(CView)),
        ("length", c_int64),
        ("program", POINTER(CInstruction)),
        ("fast_path", CFastPath),
    )


class CAxis(CStructure):
    """One spatial axis of a sliding window."""

    _fields_ = int64_fields("length step positions size stride dilation before")


class CImages(CStructure):
    """A batch of images, and the window that slides over them."""

    _fields_ = (
        ("data", c_void_p),
        *int64_fields("type count image_step channels channel_step"),
        ("axes", CAxis * SPATIAL),
    )


class CWindow(CStructure):
    """A pool or a depthwise convolution."""

    _fields_ = (("images", CImages), ("combine", c_int64), ("filters", c_void_p), ("filter_type", c_int64))


class CPanels(CStructure):
    """Filters that are packed in panels."""

    _fields_ = (
        ("data", c_void_p),
        *int64_fields("type groups filters tile keeps_taps group_step panel_step position_step"),
    )


class CConvolution(CStructure):
    """A convolution with packed filters."""

    _fields_ = (("images", CImages), ("panels", CPanels))


class CCorrelation(CStructure):
    """A convolution with unpacked filters, a wide window and few positions."""

    _fields_ = (
        ("images", CImages),
        ("data", c_void_p),
        *int64_fields("groups filters filter_step channel_step"),
        ("tap_steps", c_int64 * SPATIAL),
    )


class CPacking(CStructure):
    """The packing of filters into panels."""

    _fields_ = (
        ("data", c_void_p),
        *int64_fields("channels taps filter_step channel_step tap_step"),
        ("transform", c_float * 3 * 6),
        ("panels", CPanels),
    )


class CProduct(CStructure):
    """A stack of matrix products."""

    _fields_ = (
        ("a", c_void_p),
        ("b", c_void_p),
        *int64_fields("a_type b_type"),
        *int64_fields("packed height depth a_row_step a_depth_step b_depth_step b_column_step axes"),
        *((name, ByAxis) for name in ("sizes", "a_steps", "b_steps")),
        *int64_fields("by_table"),
    )


class CReduction(CStructure):
    """A sum, maximum or minimum over some axes."""

    _fields_ = (("data", CView), *int64_fields("combine runs run_step length step"))


class CLookup(CStructure):
    """A gathering of rows from tables."""

    _fields_ = (
        *((name, c_void_p) for name in ("data", "indices", "flag")),
        *int64_fields("type wide count index_step length table_step row_step column_step"),
    )


class CWideInstruction(CStructure):
    """One operation of a program with 64-bit values."""

    _fields_ = (*int64_fields("op type"), ("args", c_int64 * 3), ("constant", c_int64))


class CWideProgram(CStructure):
    """An elementwise program with 64-bit values."""

    _fields_ = (("length", c_int64), ("steps", POINTER(CWideInstruction)))


class CJob(CStructure):
    """A whole job. `main_op` points to the structure that `kind` selects."""

    _fields_ = (("kind", c_int64), ("main_op", c_void_p), ("epilogue", CEpilogue))
