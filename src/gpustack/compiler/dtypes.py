"""Defines the element types of tensors, by numpy's names, and the sets of them that operators accept."""

from gpuspec.shaders import ITEM_SIZES
from gpustack.skeleton import SkeletonError

ANY = frozenset(ITEM_SIZES)
BOOLEANS = frozenset({"bool"})
NUMBERS = ANY - BOOLEANS
FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
INTEGERS = NUMBERS - FLOATS
INDICES = frozenset({"int32", "int64"})

LARGEST_FLOAT = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
}

BY_ONNX_CODE = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
ONNX_CODES = {dtype: code for code, dtype in BY_ONNX_CODE.items()}


def from_onnx(code: int) -> str:
    """Returns the name of the type with this `TensorProto.DataType` code, and refuses an unsupported one."""
    if code not in BY_ONNX_CODE:
        raise SkeletonError(
            f"ONNX type {code} is not supported, only bool, floats of 16 to 64 bits, "
            "and integers of 8 to 64 bits"
        )
    return BY_ONNX_CODE[code]


def integer_range(dtype: str) -> tuple[int, int]:
    """Returns the least and the greatest value of an integer type."""
    count = 1 << (8 * ITEM_SIZES[dtype])
    least = 0 if dtype.startswith("u") else -count // 2
    return least, least + count - 1
