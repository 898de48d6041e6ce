"""The structures of `kernels/job.h`, field for field."""

from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any

MAX_AXES = 12
MAX_VALUES = 64
SPATIAL = 3
TYPES = {"float32": 0, "int32": 0, "bool": 1, "int8": 2, "uint8": 3, "int64": 4}
OPS = (
    *("head", "load", "constant"),
    *("add", "sub", "mul", "div", "max", "min", "fmax", "pow", "equal", "less", "less_equal"),
    *("add int32", "sub int32", "mul int32", "where"),
    *("neg", "abs", "sqrt", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "tanh", "erf"),
    *("from int32", "to int32", "to int8", "to uint8"),
)
COMBINATIONS = ("sum", "max", "min", "weighted sum")

_ByAxis = c_int64 * MAX_AXES


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class CKind(IntEnum):
    ELEMENTWISE = 0
    WINDOW = 1
    CONVOLUTION = 2
    PACKING = 3
    PRODUCT = 4
    REDUCTION = 5
    LOOKUP = 6
    CORRELATION = 7


class CView(Structure):
    _fields_ = (("data", c_void_p), *_integers("type column_step"), ("row_steps", _ByAxis))


class CInstruction(Structure):
    _fields_ = (("op", c_int32), ("target", c_int32), ("args", c_int32 * 3), ("constant", c_float))


class CShortcut(Structure):
    _fields_ = (("applies", c_int64), *((name, c_void_p) for name in ("bias", "residual", "low", "high")))


class CEpilogue(Structure):
    _fields_ = (
        *_integers("rows columns axes"),
        ("sizes", _ByAxis),
        ("output", CView),
        ("inputs", POINTER(CView)),
        ("length", c_int64),
        ("program", POINTER(CInstruction)),
        ("shortcut", CShortcut),
    )


class CAxis(Structure):
    _fields_ = _integers("length step positions size stride dilation before")


class CImages(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_integers("count image_step channels channel_step"),
        ("axes", CAxis * SPATIAL),
    )


class CWindow(Structure):
    _fields_ = (("images", CImages), ("combine", c_int64), ("filters", c_void_p))


class CPanels(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_integers("groups filters tile keeps_taps group_step panel_step position_step"),
    )


class CConvolution(Structure):
    _fields_ = (("images", CImages), ("panels", CPanels))


class CCorrelation(Structure):
    _fields_ = (
        ("images", CImages),
        ("data", c_void_p),
        *_integers("groups filters filter_step channel_step"),
        ("tap_steps", c_int64 * SPATIAL),
    )


class CPacking(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_integers("channels taps filter_step channel_step tap_step"),
        ("transform", c_float * 3 * 6),
        ("panels", CPanels),
    )


class CProduct(Structure):
    _fields_ = (
        ("a", c_void_p),
        ("b", c_void_p),
        *_integers("packed height depth a_row_step a_depth_step b_depth_step b_column_step axes"),
        *((name, _ByAxis) for name in ("sizes", "a_steps", "b_steps")),
    )


class CReduction(Structure):
    _fields_ = (("data", CView), *_integers("combine runs run_step length step"))


class CLookup(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("data", "indices", "flag")),
        *_integers("wide count index_step length table_step row_step column_step"),
    )


class CJob(Structure):
    _fields_ = (("kind", c_int64), ("main_op", c_void_p), ("tail", CEpilogue))
