"""Arithmetic, activations and casts."""

from collections.abc import Set
from functools import partial

from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import BOOLEANS, BY_ONNX_CODE, FLOATS, LARGEST_FLOAT, NUMBERS
from gpustack.compiler.ir import Value, apply, cast, constant
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape
from gpustack.skeleton import SkeletonError

# Operators that are one operation of the engine: its name, how many inputs it has, and their types.
_DIRECT = {
    "Add": ("add", 2, NUMBERS),
    "Sub": ("sub", 2, NUMBERS),
    "Mul": ("mul", 2, NUMBERS),
    "Div": ("div", 2, NUMBERS),
    "Sqrt": ("sqrt", 1, FLOATS),
    "Erf": ("erf", 1, FLOATS),
    "Tanh": ("tanh", 1, FLOATS),
}


def _direct(op: str, arity: int, types: Set[str], call: Call) -> Value:
    return apply(op, *(call.input(position, types) for position in range(arity)))


for _name, _row in _DIRECT.items():
    operator(_name)(partial(_direct, *_row))


@operator("Pow")
def power(call: Call) -> Value:
    base = call.input(0, NUMBERS)
    return apply("pow", base, call.input(1, NUMBERS), dtype=base.dtype)


@operator("Relu")
def relu(call: Call) -> Value:
    return apply("max", call.input(0, NUMBERS), 0)


@operator("Clip")
def clip(call: Call) -> Value:
    x: Value = call.input(0, NUMBERS if call.opset >= 12 else FLOATS)
    for op, name, position, sign in (("max", "min", 1, -1), ("min", "max", 2, 1)):
        if call.opset < 11:
            x = apply(op, x, call.number(name, sign * LARGEST_FLOAT["float32"]))
        elif (bound := call.optional(position)) is not None:
            x = apply(op, x, reshape(bound, ()))
        elif x.dtype in FLOATS:  # the default bound is finite, so it clips an infinity
            x = apply(op, x, sign * LARGEST_FLOAT[x.dtype])
    return x


@operator("Cast")
def cast_to(call: Call) -> Value:
    code = call.integer("to")
    if code not in BY_ONNX_CODE:
        raise SkeletonError(f"casting to ONNX type {code} is not supported")
    # Both apply only to floats of 8 bits or fewer, which were refused above.
    call.flag("saturate", True, since=19)
    if call.opset >= 24:
        call.choice("round_mode", "up", "down", "nearest")
    return cast(call.input(0), BY_ONNX_CODE[code])


@operator("Identity")
def identity(call: Call) -> Value:
    return call.input(0)


@operator("Dropout", structural=(2,))
def dropout(call: Call) -> tuple[Value, Value]:
    """Outside training nothing is dropped, whatever the ratio and the seed."""
    x = call.input(0, FLOATS)
    if call.opset < 12:
        call.number("ratio", 0.5)
    else:
        call.integer("seed", 0)
        call.optional(1, FLOATS)
        training = call.structural(2, BOOLEANS)
        if training is not None and any(training.items):
            raise SkeletonError("training mode is not supported; export the model for inference")
    return x, constant("bool" if call.opset >= 10 else x.dtype, 1, x.shape)
