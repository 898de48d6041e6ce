"""The filters with which images are sampled between their elements."""

from gpustack.compiler.ir import Value, apply, compare, stored, where

RADII = {"linear": 1, "cubic": 2}


def clamp(x: Value, low: float, high: float) -> Value:
    return apply("min", apply("max", x, low), high)


def within(x: Value, low: float, high: float) -> Value:
    return apply("and", compare("less_equal", low, x), compare("less_equal", x, high))


def weighed(x: Value, weights: Value) -> Value:
    """An element whose weight is zero contributes nothing, even if it is infinite or a NaN."""
    return where(compare("equal", weights, 0), 0, x * weights)


def filter_weight(mode: str, offset: Value, sharpness: float) -> Value:
    """Of an element at `offset` from the sample. Cubic is Keys's filter, whose `a` is `sharpness`."""
    if mode == "linear":
        return apply("max", 1 - apply("abs", offset), 0)
    distance = stored(apply("min", apply("abs", offset), RADII[mode]))
    near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * sharpness
    return where(compare("less_equal", distance, 1), near, far)
