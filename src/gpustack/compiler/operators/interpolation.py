"""The linear and cubic filters with which Resize and GridSample sample an image between its elements."""

from gpustack.compiler.ir import Value, apply, compare, stored, where

RADII = {"linear": 1, "cubic": 2}  # how many elements each filter reaches on either side


def clamp(x: Value, low: float, high: float) -> Value:
    return apply("min", apply("max", x, low), high)


def within(x: Value, low: float, high: float) -> Value:
    """Returns whether each element lies from `low` to `high`, both included."""
    return apply("and", compare("less_equal", low, x), compare("less_equal", x, high))


def apply_weights(x: Value, weights: Value) -> Value:
    """Multiplies `x` by `weights`. A weight of zero gives zero, even for an infinity or a NaN."""
    return where(compare("equal", weights, 0), 0, x * weights)


def filter_weight(mode: str, offset: Value, sharpness: float) -> Value:
    """Returns the weight of an element at `offset` from the sample.

    The cubic mode is Keys's filter, whose coefficient `a` is `sharpness`.
    """
    if mode == "linear":
        return apply("max", 1 - apply("abs", offset), 0)
    distance = stored(apply("min", apply("abs", offset), RADII[mode]))
    near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * sharpness
    return where(compare("less_equal", distance, 1), near, far)
