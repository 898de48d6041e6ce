"""Checks the tensors that users give against a model's inputs, and converts them as the GPU takes them."""

from collections.abc import Mapping, Sequence, Set

import numpy as np
from numpy.typing import ArrayLike

from grt.errors import InputError
from grt.model.load.io import ValueInfo
from grt.model.split import Split
from grt.tensors.arrays import Array, as_array, canonical, listing, little_endian, shape_text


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
    usual = type(array) is np.ndarray and (array.shape, array.dtype) == (
        port.shape,
        little_endian(port.dtype),
    )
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
