"""The element types, by numpy's names, and the sets of them that operators accept."""

from gpuspec.shaders import ITEM_SIZES

ANY = frozenset(ITEM_SIZES)
BOOLEANS = frozenset({"bool"})
NUMBERS = ANY - BOOLEANS
FLOATS = frozenset({"float16", "float32", "float64"})
INDICES = frozenset({"int32", "int64"})

LARGEST_FLOAT = {"float16": 65504.0, "float32": 3.4028234663852886e38, "float64": 1.7976931348623157e308}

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
}
