"""Random elementwise programs. Nothing sensitive follows a rounded value, so results can be held tightly."""

import numpy as np

from gpuspec.shaders import ITEM_SIZES, NARROW_FLOATS, Instruction
from support.random_shaders_memory import DTYPES

ROUNDED = (
    *("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "pow"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)
_COMPARISONS = ("equal", "less", "less_equal")
_ANY = ("add", "mul", "max", "min", "abs", "where", *_COMPARISONS, "fmax")
_NUMERIC = ("sub", "neg", "div", "mod", "fmod")
_BITWISE = ("and", "or", "not", "xor")
_EXACT = {
    "b": (*_ANY, *_BITWISE),
    "f": (*_ANY, *_NUMERIC, "floor", "ceil", "round"),
    "i": (*_ANY, *_NUMERIC, *_BITWISE, "shift_left", "shift_right", "pow"),
}
_BINARY = {*_ANY, *_NUMERIC, *_EXACT["i"]} - {"abs", "neg", "not"}
_UNCOMMON = ("fmax", "mod", "fmod", "xor", *ROUNDED[8:])  # the C has none of these


def _exact_ops(dtype):
    return _EXACT["f" if "float" in dtype else "b" if dtype == "bool" else "i"]


def every_operation():
    """Each as the operation, its arguments' type, and for a conversion the other type."""
    yield from [("pow", "float32", "float32")] * 40  # some exponents have paths of their own
    for dtype in DTYPES:
        for op in (*_exact_ops(dtype), *(ROUNDED if "float" in dtype else ()), "index", "constant"):
            yield op, dtype, dtype
        for other in DTYPES:
            yield "cast", dtype, other
            if ITEM_SIZES[other] == ITEM_SIZES[dtype] and other != "bool":
                yield "bitcast", dtype, other
            if other != dtype and "bool" not in (dtype, other) and ("float" in dtype or "int" in other):
                yield "pow", dtype, other


class Program:
    """Each method appends to it, and returns the number of a value."""

    def __init__(self, draft, shape, layout, column=1):
        self.steps, self.inputs, self.rounded = [], [], False
        self._draft, self._shape, self._layout, self._column = draft, shape, layout, column

    def emit(self, op, dtype, *args, immediate=0):
        self.steps.append(Instruction(op, dtype, args, immediate))
        return len(self.steps) - 1

    def load(self, dtype, values="special", repeated=()):
        draft = self._draft
        return self._load(draft.view(dtype, self._shape, values, draft.layout(self._layout), repeated))

    def constant(self, dtype):
        floats, whole = (0.0, 1.0, -2.5, 6.0, 0.1, np.inf, np.nan), (0, 1, 3, -1, 100)
        return self.emit(
            "constant", dtype, immediate=self._draft.choice(floats if "float" in dtype else whole)
        )

    def leaf(self, dtype):
        draft, axes = self._draft, range(len(self._shape))
        if draft.chance(0.2):
            return self.constant(dtype)
        return self.load(dtype, repeated=draft.sample(axes, draft.randint(0, len(axes)) * draft.chance(0.4)))

    def operation(self, op, value, other=None, second=None):
        """`other` is the type of a conversion's result, or of an exponent."""
        dtype = self.steps[value].dtype
        self.rounded |= op in ROUNDED and "float" in dtype
        if op == "cast":
            return self._cast(value, other)
        if op == "bitcast":
            return self.emit(op, other, value)
        if op == "constant":
            return self.constant(dtype)
        if op == "index":
            return self.emit(op, dtype, immediate=self._draft.randrange(len(self._shape)))
        if op == "pow":
            return self.emit(op, dtype, value, self._exponent(other or dtype))
        if op not in _BINARY:
            return self.emit(op, dtype, value)
        if op == "div":  # a computed zero may have either sign
            return self.emit(op, dtype, value, self.leaf(dtype))
        args = self._draft.sample([value, self.leaf(dtype) if second is None else second], 2)
        if op == "where":
            return self.emit(op, dtype, self.leaf("bool"), *args)
        return self.emit(op, "bool" if op in _COMPARISONS else dtype, *args)

    def wander(self, value, common):
        """If `common`, it keeps to what networks use: the narrower floats, booleans and usual operations."""
        draft = self._draft
        for _ in range(draft.choice((1, 2, 3, 5, 9))):
            dtype = self.steps[value].dtype
            ops = [op for op in _exact_ops(dtype) if op != "pow" and not (common and op in _UNCOMMON)]
            if common and dtype != "float32" and not (dtype in NARROW_FLOATS and draft.chance(0.8)):
                logical = dtype == "bool" and draft.chance(0.5)
                value = self.operation(draft.choice(_BITWISE[:3]) if logical else "cast", value, "float32")
            elif not common and draft.chance(0.25):
                value = self._cast(value, draft.choice(DTYPES))
            else:
                earlier = [number for number, step in enumerate(self.steps) if step.dtype == dtype]
                second = draft.choice(earlier) if draft.chance(0.3) else None
                value = self.operation(draft.choice(ops), value, second=second)
        if "float" in self.steps[value].dtype and draft.chance(0.4):
            value = self.operation(draft.choice(ROUNDED[:7] if common else ROUNDED[:7] + ROUNDED[8:]), value)
            return self.operation(draft.choice(("neg", "abs", "max")), value) if draft.chance(0.5) else value
        if common and draft.chance(0.2):
            return self._cast(value, draft.choice(("bool", "int8", "uint8", "int32", *NARROW_FLOATS)))
        return value

    def bias_residual_clamp(self, value, values):
        draft, dtype, axes = self._draft, self.steps[value].dtype, range(len(self._shape))
        others = [axis for axis in axes if axis != self._column % len(axes)] if axes else []
        for op, repeated in (("add", others), ("add", ()), ("max", axes), ("min", axes)):
            if draft.chance(0.65):
                fixed = op != "add" and draft.chance(0.5)
                other = self.constant(dtype) if fixed else self.load(dtype, values, repeated)
                value = self.emit(op, dtype, *draft.sample([value, other], 2))
        return value

    def _load(self, view):
        self.inputs.append(view)
        return self.emit("load", view.dtype, immediate=len(self.inputs) - 1)

    def _exponent(self, dtype):
        draft = self._draft
        if "float" in dtype and draft.chance(0.5):
            return self.load(dtype)
        choices = (2, 3, 0.5, 0.75, -1, 0, 2.5) if "float" in dtype else (0, 1, 2, 3, 7, 100, -1, -2)
        choices = [each for each in choices if each >= 0 or "uint" not in dtype]
        if draft.chance(0.5):
            return self.emit("constant", dtype, immediate=draft.choice(choices))
        return self._load(draft.holding(draft.numbers.choice(choices, self._shape).astype(dtype)))

    def _cast(self, value, target):
        """A float that an integer cannot hold gives what the processor likes, so those become zeros."""
        source = self.steps[value].dtype
        if "float" in source and "int" in target:
            size = self.emit("abs", source, value)
            limit = self.emit("constant", source, immediate=float(np.iinfo(target).max))
            fits = self.emit("less", "bool", size, limit)
            zero = self.emit("constant", source)
            value = self.emit("where", source, fits, size if "uint" in target else value, zero)
        return self.emit("cast", target, value)
