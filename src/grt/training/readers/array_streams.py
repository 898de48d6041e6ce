"""Reads arrays of examples a block at a time, so that a file of any size needs little memory."""

import contextlib
import io
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from grt.errors import InputError
from grt.files import read_file, reading
from grt.tensors.arrays import Array, listing
from grt.tensors.npz import open_arrays
from grt.training.readers.examples import changed_error, require_seekable

_NPY = ".npy"
_SKIP_SIZE = 1 << 20
_PASS_SIZE = 64 << 20  # how much of an array in Fortran order one pass over its file gathers

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_RECORD = 1 + math.prod(_CIFAR_SHAPE)  # the bytes of a label and an image
_CIFAR_CLASSES = 10
_MAX_CIFAR_PIPE = 1 << 30


class Column(NamedTuple):
    """One array, with the examples along its first axis."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    blocks: Callable[[int], Iterator[Array]]  # yields that many examples at a time; the last may be short
    divisor: int = 1  # the stored values are divided by this to give the model's


def array_column(array: Array) -> Column:
    """Returns the column for an array that is already in memory."""

    def blocks(count: int) -> Iterator[Array]:
        return (array[start : start + count] for start in range(0, len(array), count))

    return Column(array.dtype, array.shape, blocks)


def npy_column(path: str) -> Column:
    """Returns the column for an .npy file, of which only the header is read now."""
    with open_arrays(path) as file:
        if not _is_npy(file):
            raise InputError(f"{path!r} is an .npz archive; NAME=FILE takes an .npy file")
    return _NpyFile(path, None).column()


def npz_columns(path: str) -> dict[str, Column]:
    """Returns a column for each array in an .npz file, by the array's name."""
    with open_arrays(path) as file:
        if _is_npy(file):
            raise InputError(
                f"{path!r} holds one array with no name; give it as NAME=FILE.npy, or use numpy.savez"
            )
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
    if others := [name for name in members if not name.endswith(_NPY)]:
        raise InputError(f"{path!r} holds files that are not arrays: {listing(others)}")
    return {name.removesuffix(_NPY): _NpyFile(path, name).column() for name in members}


def _is_npy(file: io.BufferedReader) -> bool:
    """Returns whether the file is an .npy. It refuses a pipe, since the file will be read again."""
    require_seekable(file, os.fspath(file.name))
    return file.peek(6).startswith(np.lib.format.MAGIC_PREFIX)


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


class _NpyFile:
    """An .npy file, or one member of an .npz. It is open only while it is being read."""

    def __init__(self, path: str, member: str | None) -> None:
        self._path, self._member = path, member
        with self._opened() as stream:
            self._header = _read_header(stream)

    def column(self) -> Column:
        shape, fortran_order, dtype = self._header
        return Column(dtype, shape, self._gathered_blocks if fortran_order else self._blocks)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with open_arrays(self._path) as file:
            if self._member is None:
                yield file
                return
            with zipfile.ZipFile(file) as archive:
                if self._member not in archive.namelist():
                    raise changed_error(repr(self._path))
                with archive.open(self._member) as member:
                    yield member

    @contextlib.contextmanager
    def _values(self) -> Iterator[IO[bytes]]:
        with self._opened() as stream:
            if _read_header(stream) != self._header:
                raise changed_error(repr(self._path))
            yield stream

    def _read(self, stream: IO[bytes], count: int) -> Array:
        """Reads `count` elements. If the file ends too soon, numpy raises a ValueError."""
        dtype = self._header.dtype
        return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)

    def _blocks(self, count: int) -> Iterator[Array]:
        total, *shape = self._header.shape
        with self._values() as stream:
            for start in range(0, total, count):
                taken = min(count, total - start)
                yield self._read(stream, taken * math.prod(shape)).reshape(taken, *shape)

    def _gathered_blocks(self, count: int) -> Iterator[Array]:
        """Yields the blocks of an array in Fortran order.

        Each example is then spread over the whole file, so this reads the file in several passes.
        """
        total, *shape = self._header.shape
        elements, item_size = math.prod(shape), self._header.dtype.itemsize
        per_pass = count * max(1, _PASS_SIZE // max(1, count * elements * item_size))
        for start in range(0, total, per_pass):
            taken = min(per_pass, total - start)
            with self._values() as stream:
                gathered = np.empty((elements, taken), self._header.dtype)
                for row in gathered:
                    _skip(stream, start * item_size)
                    row[:] = self._read(stream, taken)
                    _skip(stream, (total - start - taken) * item_size)
            examples = gathered.reshape(*reversed(shape), taken).T
            for at in range(0, taken, count):
                yield examples[at : at + count].copy()  # a view would keep the whole pass in memory
            del gathered, examples, row


def _read_header(stream: IO[bytes]) -> _NpyHeader:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    header = _NpyHeader(*read(stream))
    if header.dtype.hasobject:
        raise ValueError("the array is pickled")
    if min(header.shape, default=0) < 0:
        raise ValueError("the array has a negative size")
    return header


def _skip(stream: IO[bytes], size: int) -> None:
    """Skips `size` bytes. In an archive it reads them, since seeking would turn the checksum off."""
    if not isinstance(stream, zipfile.ZipExtFile):
        stream.seek(size, os.SEEK_CUR)
        return
    while size and (skipped := stream.read(min(size, _SKIP_SIZE))):
        size -= len(skipped)


def cifar_columns(path: str) -> dict[str, Column]:
    """Returns the images and the labels of a CIFAR-10 binary file, as the columns "x" and "y".

    Each record is a label, and then a red, a green and a blue plane. Pixels are scaled to between 0 and 1.
    """
    noun = "CIFAR-10 file"
    not_cifar = InputError(
        f"{path!r} is not a file of CIFAR-10's binary version; give one such as data_batch_1.bin"
    )
    # The examples are counted before they are sealed, so what comes through a pipe has to be kept in memory.
    piped = None if os.path.isfile(path) else read_file(path, _MAX_CIFAR_PIPE, noun)  # noqa: PTH113
    total, rest = divmod(Path(path).stat().st_size if piped is None else len(piped), _CIFAR_RECORD)
    if rest:
        raise not_cifar

    def blocks(place: slice, shape: tuple[int, ...], count: int) -> Iterator[Array]:
        with reading(path, noun) if piped is None else io.BytesIO(piped) as file:
            for start in range(0, total, count):
                size = min(count, total - start) * _CIFAR_RECORD
                data = np.frombuffer(file.read(size), np.uint8)
                if len(data) < size or data[::_CIFAR_RECORD].max() >= _CIFAR_CLASSES:
                    raise not_cifar
                yield data.reshape(-1, _CIFAR_RECORD)[:, place].reshape(-1, *shape)

    byte = np.dtype(np.uint8)
    return {
        "x": Column(byte, (total, *_CIFAR_SHAPE), partial(blocks, slice(1, None), _CIFAR_SHAPE), 255),
        "y": Column(byte, (total,), partial(blocks, slice(1), ())),
    }
