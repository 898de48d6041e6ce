"""Checks the tensors that users give against a model's inputs, and converts them as the GPU takes them."""

import functools
from collections.abc import Mapping, Sequence, Set
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from gpuspec.shaders import Shape
from gpuspec.sizes import VaryingSize, bounds
from grt.errors import InputError
from grt.model.load.input_shapes import layout_advice
from grt.model.load.io import ValueInfo
from grt.model.split import Split
from grt.tensors.arrays import (
    Array,
    as_array,
    canonical,
    is_float,
    listing,
    little_endian,
    require_known,
    shape_text,
)

# Python's floats are doubles, and an .npy file cannot hold bfloat16.
_ROUNDED_FROM = {"float32": "float64", "bfloat16": "float32"}


def conform(feeds: Mapping[str, ArrayLike], split: Split, state: Set[str] = frozenset()) -> list[Array]:
    """Returns the inputs that are neither pinned nor `state`, in order and as the GPU takes them."""
    refuse_state(feeds, state)
    require_known("input", feeds, dict.fromkeys([*(info.name for info in split.inputs), *split.pins]))
    for name, pinned in split.pins.items():
        if name in feeds and not _equals_pin(as_array(name, feeds[name]), pinned):
            raise InputError(
                f"input {name!r} was pinned to {str(pinned.tolist())[:60]}; leave it out, or record again"
            )
    return [_conform_one(info, feeds) for info in split.inputs if info.name not in state]


def conform_to(feeds: Mapping[str, ArrayLike], inputs: Sequence[ValueInfo]) -> list[Array]:
    """Returns exactly these inputs, in order and as the GPU takes them."""
    if unknown := feeds.keys() - (names := [info.name for info in inputs]):
        raise InputError(f"input {listing(unknown)} is not wanted here; give only {listing(names)}")
    return [_conform_one(info, feeds) for info in inputs]


def refuse_state(feeds: Mapping[str, ArrayLike], state: Set[str]) -> None:
    """Refuses a run that feeds any of the inputs that are `state`."""
    if kept := state & feeds.keys():
        raise InputError(f"input {listing(kept)} is state, which stays in the TEE; set it with reset_state")


def unmatched_pins(split: Split, pins: Mapping[str, Array]) -> list[str]:
    """Returns the names of the `pins` that a split does not have, or has with another value."""

    def matches(value: Array, pinned: Array) -> bool:
        if value.ndim != pinned.ndim:  # A pin is typed by hand, often without all of its brackets.
            value, pinned = value.ravel(), pinned.ravel()
        return _equals_pin(value, pinned)

    return [
        name for name, value in pins.items() if name not in split.pins or not matches(value, split.pins[name])
    ]


def explain_misfit(inputs: Sequence[ValueInfo], shapes: Mapping[str, Shape]) -> str | None:
    """Says why a split's inputs cannot have these shapes, or returns None if they can.

    An input that `shapes` leaves out fits.
    """
    first_use: dict[int, tuple[str, int]] = {}
    for info in inputs:
        expected, shape = cast(Shape, info.shape), shapes.get(info.name)
        if shape is None or shape == expected:
            continue
        if not _is_within(shape, expected):
            return (
                f"the shape of input {info.name!r} is {shape_text(shape)}, and the recording is for "
                f"{shape_text(expected)}"
            )
        for size, allowed in zip(shape, expected, strict=True):
            if isinstance(allowed, VaryingSize):
                name, first = first_use.setdefault(allowed, (info.name, size))
                if first != size:
                    return (
                        f"a dimension is {first} in input {name!r} and {size} in input {info.name!r}, "
                        "and the recording needs it to be the same"
                    )
    return None


@functools.lru_cache(256)  # A decoder has dozens of inputs of one shape.
def _is_within(shape: Shape, expected: Shape) -> bool:
    ranges = map(bounds, expected)
    return len(shape) == len(expected) and all(
        low <= size <= high for size, (low, high) in zip(shape, ranges, strict=True)
    )


def _equals_pin(given: Array, pinned: Array) -> bool:
    if is_float(pinned.dtype):
        given = canonical(given, pinned.dtype.name)
    if not given.ndim:
        given = given.reshape((1,) * pinned.ndim)
    return np.array_equal(given, pinned, equal_nan=True)


def _conform_one(info: ValueInfo, feeds: Mapping[str, ArrayLike]) -> Array:
    array, expected = feeds.get(info.name), cast(Shape, info.shape)
    if (
        type(array) is np.ndarray
        and array.dtype == little_endian(info.dtype)
        and (array.shape == expected or _is_within(array.shape, expected))
    ):
        return np.asarray(array, order="C")
    return _convert(info, feeds)


def _convert(info: ValueInfo, feeds: Mapping[str, ArrayLike]) -> Array:
    shape = cast(Shape, info.shape)
    expected = f"{info.dtype} of shape {shape_text(shape)}"
    if info.name not in feeds:
        raise InputError(f"input {info.name!r} is missing; expected {expected}")
    array = as_array(info.name, feeds[info.name])
    given = f"{array.dtype.name} of shape {shape_text(array.shape)}"
    refusal = f"input {info.name!r} is {given}; expected {expected}"
    if not _is_within(array.shape, shape):
        raise InputError(refusal + layout_advice(array.shape, lambda other: _is_within(tuple(other), shape)))
    converted = canonical(array, info.dtype)
    if not is_float(converted.dtype):
        if not (np.can_cast(array.dtype, converted.dtype) or np.array_equal(converted, array)):
            raise InputError(
                f"input {info.name!r} holds values that do not fit its type; expected {expected}"
            )
    elif array.dtype.name not in (info.dtype, _ROUNDED_FROM.get(info.dtype)):
        # Integers are often an image's bytes, which the model expects to be scaled.
        scaling = "" if is_float(array.dtype) else ", and scale it as in training"
        raise InputError(f"{refusal}; convert it, as in x.astype({info.dtype!r}){scaling}")
    return converted
