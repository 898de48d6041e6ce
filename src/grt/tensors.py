"""Tensors as users bring them and take them away: .npy and .npz files, pins, and feeds."""

from __future__ import annotations

import functools
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grt.errors import InputError

if TYPE_CHECKING:
    from grt.model import Port, Split

Array = NDArray[Any]

_MAGICS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")
_NAMES_SHOWN = 12
_UNNAMED = "arr_0"  # what numpy.savez calls an array that it is given no name for
# What numpy and zipfile raise between them for a damaged file.
_DAMAGE = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    zipfile.BadZipFile,
    zlib.error,
)


def listing(names: Iterable[str]) -> str:
    """Names for a one-line message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - _NAMES_SHOWN} more" if len(quoted) > _NAMES_SHOWN else ""
    return (", ".join(quoted[:_NAMES_SHOWN]) or "none") + more


def shape_text(shape: Sequence[int | str | None]) -> str:
    """As `--shape` spells it."""
    sizes = ("?" if size is None else repr(size) if isinstance(size, str) else str(size) for size in shape)
    return "x".join(sizes) or "scalar"


def load_inputs(specs: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Each spec is an .npz by input name, NAME=FILE.npy, or one unnamed array if `names` has only one."""
    feeds: dict[str, Array] = {}
    for spec in specs:
        for name, array in _load_spec(spec, names).items():
            if name in feeds:
                raise InputError(f"input {name!r} is given twice")
            feeds[name] = array
    return feeds


def _load_spec(spec: str, names: Sequence[str]) -> dict[str, Array]:
    # Both a name and a path may hold "=".
    name = max((name for name in names if spec.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in spec and not _exists(spec):
        name = spec.partition("=")[0]
    if name is not None:
        return {name: _load_array(spec[len(name) + 1 :])}
    loaded = _load(spec)
    if isinstance(loaded, dict):
        if list(loaded) != [_UNNAMED] or _UNNAMED in names:
            return loaded
        loaded = loaded[_UNNAMED]
    if len(names) != 1:
        raise InputError(
            f"{spec!r} does not say which input it is, of {listing(names)}; "
            "use NAME=FILE.npy or an .npz by input name"
        )
    return {names[0]: loaded}


def _exists(path: str) -> bool:
    try:
        return Path(path).exists()
    except OSError:
        return False


def _load_array(path: str) -> Array:
    loaded = _load(path)
    if isinstance(loaded, dict):
        raise InputError(f"{path!r} is an .npz archive; NAME=FILE takes an .npy file")
    return loaded


def load_archive(path: str) -> dict[str, Array]:
    loaded = _load(path)
    if not isinstance(loaded, dict):
        raise InputError(f"{path!r} holds one array with no name; save named arrays with numpy.savez")
    return loaded


def _load(path: str) -> Array | dict[str, Array]:
    try:
        with Path(path).open("rb") as file:
            if not file.peek(6).startswith(_MAGICS):
                raise InputError(f"{path!r} is not an .npy or .npz file; write it with numpy.save or savez")
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path!r} declares an array that does not fit in memory") from None
    except _DAMAGE as error:
        cause = "holds Python objects, which are never unpickled" if "pickle" in str(error) else "is damaged"
        raise InputError(f"{path!r} {cause}; save plain arrays with numpy.save or savez") from None
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise InputError(f"{path!r} holds files that are not arrays: {listing(others)}")
    return arrays


def parse_pin(text: str) -> tuple[str, Array]:
    """NAME=VALUE, where VALUE is a number, true or false, a JSON list, or the path of an .npy file."""
    name, _, value = text.partition("=")
    if not name or not value:
        raise InputError(f"--pin takes NAME=VALUE, not {text!r}")
    if value.endswith(".npy"):
        return name, _load_array(value)
    try:
        return name, as_array(name, json.loads(value))
    except (ValueError, RecursionError, InputError):
        raise InputError(
            f"cannot pin {name!r} to {value!r:.60}; give a number, a list such as [1,2], or an .npy file"
        ) from None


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


def pinned_value(port: Port, value: ArrayLike) -> Array:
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


def conform_ports(feeds: Mapping[str, ArrayLike], ports: Sequence[Port]) -> list[Array]:
    if unknown := feeds.keys() - (names := [port.name for port in ports]):
        raise InputError(f"input {listing(unknown)} is not wanted here; give only {listing(names)}")
    return [_conform_one(port, feeds) for port in ports]


def _repeats(given: Array, pinned: Array) -> bool:
    if pinned.dtype.kind == "f":
        given = canonical(given, pinned.dtype.name)
    if not given.ndim:
        given = given.reshape((1,) * pinned.ndim)
    return np.array_equal(given, pinned, equal_nan=True)


def _conform_one(port: Port, feeds: Mapping[str, ArrayLike]) -> Array:
    array = feeds.get(port.name)
    usual = type(array) is np.ndarray and (array.shape, array.dtype) == (port.shape, _stored_as(port.dtype))
    return np.asarray(array, order="C") if usual else _convert(port, feeds)


def _convert(port: Port, feeds: Mapping[str, ArrayLike]) -> Array:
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


def write_npz(file: BinaryIO, outputs: Mapping[str, Array]) -> None:
    """numpy.savez takes names as keyword arguments, so it cannot write every name."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
