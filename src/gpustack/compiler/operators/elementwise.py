"""Lowers ONNX's elementwise arithmetic and casts, along with Clip, Identity and Dropout."""

from collections.abc import Set
from functools import partial, reduce

from gpuspec.shaders import ITEM_SIZES
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import BOOLEANS, FLOATS, LARGEST_FLOAT, NUMBERS, from_onnx
from gpustack.compiler.ir import Value, apply, cast, compare, constant, same_type, where, widened
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape
from gpustack.skeleton import SkeletonError

# Operators that are the engine's operation of the same name, by their number of inputs and their types.
_DIRECT = (
    (2, NUMBERS, ("Add", "Sub", "Mul", "Div")),
    (1, NUMBERS, ("Abs", "Neg")),
    (1, FLOATS, ("Floor", "Ceil", "Round", "Sqrt", "Erf", "Exp", "Expm1", "Log", "Log1p")),
    (1, FLOATS, ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")),
)


def lower_directly(op: str, arity: int, types: Set[str], call: Call) -> Value:
    """Lowers an operator that is one operation of the engine."""
    return apply(op, *(call.input(position, types) for position in range(arity)))


for _arity, _types, _names in _DIRECT:
    for _name in _names:
        operator(_name)(partial(lower_directly, _name.lower(), _arity, _types))


@operator("Pow")
def power(call: Call) -> Value:
    base = call.input(0, NUMBERS)
    wide = widened(base)
    return cast(apply("pow", wide, call.input(1, NUMBERS), dtype=wide.dtype), base.dtype)


@operator("Mod")
def modulo(call: Call) -> Value:
    return lower_directly("fmod" if call.flag("fmod") else "mod", 2, NUMBERS, call)


@operator("Reciprocal")
def reciprocal(call: Call) -> Value:
    return apply("div", 1, call.input(0, FLOATS))


@operator("Sign")
def sign_of(call: Call) -> Value:
    x = call.input(0, NUMBERS)
    return where(compare("less", 0, x), 1, where(compare("less", x, 0), -1, x))


def _lower_variadic(op: str, types: Set[str], call: Call, average: bool = False) -> Value:
    """Lowers an operator that folds any number of inputs with `op`."""
    inputs = [call.input(position, types) for position in range(max(call.arity, 1))]
    result = reduce(partial(apply, op), map(widened, inputs))
    return cast(result / len(inputs) if average else result, same_type(*inputs))


operator("Max")(partial(_lower_variadic, "max", NUMBERS))
operator("Min")(partial(_lower_variadic, "min", NUMBERS))
operator("Sum")(partial(_lower_variadic, "add", FLOATS))
operator("Mean")(partial(_lower_variadic, "add", FLOATS, average=True))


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


def skip_small_float_settings(call: Call, rounding: bool) -> None:
    """Takes and ignores the attributes that apply only to floats of 8 bits or fewer, which are refused."""
    call.flag("saturate", True, since=19)
    if rounding and call.opset >= 24:
        call.choice("round_mode", "up", "down", "nearest")


@operator("Cast")
def cast_to(call: Call) -> Value:
    skip_small_float_settings(call, rounding=True)
    return cast(call.input(0), from_onnx(call.integer("to")))


@operator("CastLike")
def cast_like(call: Call) -> Value:
    skip_small_float_settings(call, rounding=True)
    return cast(call.input(0), call.input(1).dtype)


@operator("BitCast")
def bit_cast(call: Call) -> Value:
    x = call.input(0)
    dtype = from_onnx(call.integer("to"))
    if ITEM_SIZES[x.dtype] != ITEM_SIZES[dtype]:
        raise SkeletonError(f"{x.dtype} and {dtype} differ in width")
    # A stored boolean must be 0 or 1.
    return cast(x, dtype) if dtype == "bool" else apply("bitcast", x, dtype=dtype)


@operator("Identity")
def identity(call: Call) -> Value:
    return call.input(0)


@operator("Dropout", structural=(2,))
def dropout(call: Call) -> tuple[Value, Value]:
    """Returns the input and a mask of ones: in inference nothing is dropped, whatever the ratio and seed."""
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
