"""Fits the tensors that users give to a model's inputs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grt.errors import InputError

if TYPE_CHECKING:
    from grt.model import Split, ValueInfo

Array = NDArray[Any]

_NAMES_SHOWN = 12


def listing(names: Iterable[str]) -> str:
    """Names for a one-line message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - _NAMES_SHOWN} more" if len(quoted) > _NAMES_SHOWN else ""
    return (", ".join(quoted[:_NAMES_SHOWN]) or "none") + more


def shape_text(shape: Sequence[int | str | None]) -> str:
    """As `--shape` spells it."""
    sizes = ("?" if size is None else repr(size) if isinstance(size, str) else str(size) for size in shape)
    return "x".join(sizes) or "scalar"


def as_array(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(f"input {name!r} is not a rectangular array") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"input {name!r} must be an array of numbers, not of {array.dtype.name}")
    return array


def canonical(array: Array, dtype: str) -> Array:
    """As the GPU takes it: little-endian, in C order."""
    with np.errstate(all="ignore"):
        return np.asarray(array, _stored_as(dtype), order="C")


@functools.cache
def _stored_as(dtype: str) -> np.dtype[Any]:
    return np.dtype(dtype).newbyteorder("<")


def pinned_value(port: ValueInfo, value: ArrayLike) -> Array:
    """Pins are typed by hand, so any type will do that holds the value, and a number fills a list of one."""
    array = as_array(port.name, value)
    converted = canonical(array, port.dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"input {port.name!r} is {port.dtype}, which cannot hold the value pinned to it")
    return converted.reshape((1,) * len(port.shape)) if port.shape and not array.ndim else converted


def conform(feeds: Mapping[str, ArrayLike], split: Split, held: Set[str] = frozenset()) -> list[Array]:
    """The inputs that are neither pinned nor `held` in the TEE, in order, as the GPU takes them."""
    if kept := held & feeds.keys():
        raise InputError(f"input {listing(kept)} is state, which stays in the TEE; set it with reset_state")
    names = dict.fromkeys([*(port.name for port in split.inputs), *split.pins])
    if unknown := [name for name in feeds if name not in names]:
        raise InputError(f"the model has no input {listing(unknown)}; its inputs are {listing(names)}")
    for name, pinned in split.pins.items():
        if name in feeds and not _repeats(as_array(name, feeds[name]), pinned):
            raise InputError(
                f"input {name!r} was pinned to {str(pinned.tolist())[:60]}; leave it out, or record again"
            )
    return [_conform_one(port, feeds) for port in split.inputs if port.name not in held]


def conform_ports(feeds: Mapping[str, ArrayLike], ports: Sequence[ValueInfo]) -> list[Array]:
    if unknown := feeds.keys() - (names := [port.name for port in ports]):
        raise InputError(f"input {listing(unknown)} is not wanted here; give only {listing(names)}")
    return [_conform_one(port, feeds) for port in ports]


def _repeats(given: Array, pinned: Array) -> bool:
    if pinned.dtype.kind == "f":
        given = canonical(given, pinned.dtype.name)
    if not given.ndim:
        given = given.reshape((1,) * pinned.ndim)
    return np.array_equal(given, pinned, equal_nan=True)


def _conform_one(port: ValueInfo, feeds: Mapping[str, ArrayLike]) -> Array:
    array = feeds.get(port.name)
    usual = type(array) is np.ndarray and (array.shape, array.dtype) == (port.shape, _stored_as(port.dtype))
    return np.asarray(array, order="C") if usual else _convert(port, feeds)


def _convert(port: ValueInfo, feeds: Mapping[str, ArrayLike]) -> Array:
    expected = f"{port.dtype} of shape {shape_text(port.shape or ())}"
    if port.name not in feeds:
        raise InputError(f"input {port.name!r} is missing; expected {expected}")
    array = as_array(port.name, feeds[port.name])
    narrows = (array.dtype.name, port.dtype) == ("float64", "float32")
    integers = array.dtype.kind in "iu" and np.dtype(port.dtype).kind in "iu"
    if array.shape != port.shape or not (array.dtype.name == port.dtype or narrows or integers):
        raise InputError(
            f"input {port.name!r} is {array.dtype.name} of shape {shape_text(array.shape)}; "
            f"expected {expected}"
        )
    if integers and array.size and not np.can_cast(array.dtype, port.dtype):
        limits = np.iinfo(port.dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise InputError(
                f"input {port.name!r} holds values that do not fit its type; expected {expected}"
            )
    return canonical(array, port.dtype)
