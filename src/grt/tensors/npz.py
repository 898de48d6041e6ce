"""Reads the commands' inputs and pins from .npy and .npz files, and writes their outputs to such files."""

import json
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from grt.errors import InputError
from grt.files import StrPath, whole_file
from grt.tensors.arrays import Array, as_array, listing

_MAGICS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")
_UNNAMED = "arr_0"  # what numpy.savez calls an array that it is given no name for
# numpy and zipfile raise all of these for damaged files.
_DAMAGED_FILE_ERRORS = (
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


def load_inputs(specs: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Reads the values of `--input`, and returns the arrays by input name.

    Each spec is an .npz by input name, NAME=FILE.npy, or a file with one unnamed array. The last is allowed
    only if `names`, the inputs that the model needs, has a single entry.
    """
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


def _load(path: str) -> Array | dict[str, Array]:
    with open_arrays(path) as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = dict(loaded)
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise InputError(
            f"{path!r} holds files that are not arrays, such as {others[0]!r}; if it is from torch.save, "
            "write each tensor's .numpy() with numpy.save or savez"
        )
    return arrays


@contextmanager
def open_arrays(path: str) -> Iterator[BufferedReader]:
    """Opens an .npy or .npz file. Whatever goes wrong while the block reads it becomes an InputError."""
    try:
        with Path(path).open("rb") as file:
            if not file.peek(6).startswith(_MAGICS):
                raise InputError(f"{path!r} is not an .npy or .npz file; write it with numpy.save or savez")
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path!r} declares an array that does not fit in memory") from None
    except _DAMAGED_FILE_ERRORS as error:
        cause = "holds Python objects, which are never unpickled" if "pickle" in str(error) else "is damaged"
        raise InputError(f"{path!r} {cause}; save plain arrays with numpy.save or savez") from None


def parse_pin(text: str) -> tuple[str, Array]:
    """Parses NAME=VALUE, where VALUE is a number, true or false, a JSON list, or an .npy file's path."""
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


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def check_room(path: Path, names: Collection[str]) -> None:
    """Refuses an .npy file as the place for these outputs, unless there is exactly one."""
    if _is_npy(path) and len(set(names)) != 1:
        raise InputError(f"an .npy cannot hold the outputs {listing(names)}; name an .npz")


def storable(array: Array) -> Array:
    """Returns bfloat16 as float32, which holds it exactly, since an .npy file has no name for that type."""
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def save_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Writes the outputs as an .npz by name, or the only output as an .npy if the path ends in that."""
    check_room(path, outputs)
    with whole_file(path) as file:
        if _is_npy(path):
            np.lib.format.write_array(file, storable(*outputs.values()), allow_pickle=False)
        else:
            write_npz(file, outputs)


def load_saved(path: StrPath, names: Sequence[str]) -> dict[str, Array]:
    """Reads what `save_outputs` wrote. An .npy file's array is called by the first of `names`."""
    loaded = _load(str(path))
    return loaded if isinstance(loaded, dict) else dict(zip(names, [loaded], strict=False))


def write_npz(file: BinaryIO, outputs: Mapping[str, Array]) -> None:
    """Writes an .npz with any names. numpy.savez takes them as keyword arguments, which rules some out."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable(array), allow_pickle=False)
