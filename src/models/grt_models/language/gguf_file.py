"""Opens a GGUF file: its metadata, and where its tensors are. It refuses a file that cannot be read."""

import itertools
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import DTypeLike

from grt_models.language.settings import UnsupportedModel, shown
from grt_models.language.tensors import BLOCK_TYPES, FLOAT_TYPES, Array, StoredTensor, in_file

MAX_HEADER = 256 << 20
MAX_ENTRIES = 1 << 14  # of metadata, and of tensors
MAX_ITEMS = 1 << 22  # in all of the metadata's arrays

_MAX_RANK = 4
_LENGTH = struct.Struct("<Q")  # comes before each string
_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


class GgufFile:
    """A GGUF file whose header is sound, and which holds all of its tensors. Raises UnsupportedModel."""

    def __init__(self, path: Path) -> None:
        try:
            reader = _BoundedReader(path)
            self.metadata: Mapping[str, Any] = _Metadata(path, reader)
        except OSError as error:
            raise UnsupportedModel(f"cannot read {path} ({error.strerror}); check the path") from None
        except (ValueError, KeyError) as error:
            raise _damaged(path, error) from None
        self.path = path
        self.tensors: Mapping[str, StoredTensor] = reader.located


def _damaged(path: Path, error: Exception) -> UnsupportedModel:
    cause = "it has text that is not UTF-8" if isinstance(error, UnicodeError) else str(error)[:200]
    return UnsupportedModel(f"{path} is damaged ({cause}); get a fresh copy")


class _SkippedArray(NamedTuple):
    item_type: gguf.GGUFValueType
    items: int
    offset: int
    size: int


class _BoundedReader(gguf.GGUFReader):
    """Adds the checks of bounds that the library's reader lacks, and skips arrays, which take it seconds."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, _SkippedArray] = {}  # by where the value starts
        self.located: dict[str, StoredTensor] = {}
        self._path, self._items_left = path, MAX_ITEMS
        with path.open("rb") as file:
            magic, version = file.read(4), file.read(4)
        if magic != b"GGUF":
            raise UnsupportedModel(f"{path} is not a GGUF file; check the path, or get a fresh copy")
        if int.from_bytes(version, "big") in gguf.READER_SUPPORTED_VERSIONS:
            raise UnsupportedModel(
                f"{path} is big-endian, which is not supported; convert it with `gguf-convert-endian`"
            )
        if (number := int.from_bytes(version, "little")) not in gguf.READER_SUPPORTED_VERSIONS and number:
            raise UnsupportedModel(
                f"{path} is in version {number} of GGUF, which is not supported; convert the model again"
            )
        super().__init__(path)

    def _check_end(self, end: int, what: str) -> None:
        if end > len(self.data):
            raise UnsupportedModel(
                f"{self._path} is cut short or damaged: it has {len(self.data):,} bytes, "
                f"but {what} needs {end:,}; get a fresh copy"
            )

    def _check_header(self, end: int) -> None:
        self._check_end(end, "its header")
        if end > MAX_HEADER:
            raise ValueError(f"its header is larger than {MAX_HEADER >> 20} MiB")

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None) -> Array:
        item = np.dtype(dtype).newbyteorder("<")
        self._check_header(offset + int(count) * item.itemsize)
        return np.frombuffer(self.data, item, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        if count > MAX_ENTRIES:
            raise ValueError(f"it claims {count:,} entries of metadata, and the limit is {MAX_ENTRIES:,}")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        if count > MAX_ENTRIES:
            raise ValueError(f"it claims {count:,} tensors, and the limit is {MAX_ENTRIES:,}")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Array], list[int], list[gguf.GGUFValueType]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = gguf.GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        items, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        self._items_left -= items
        if self._items_left < 0:
            raise ValueError(f"its arrays claim more than {MAX_ITEMS:,} items")
        if item_type == gguf.GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if item_type == gguf.GGUFValueType.STRING:
            end = self._after_strings(start, items)
        else:
            end = start + items * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        self.arrays[orig_offs] = _SkippedArray(item_type, items, start, end - start)
        # The library finds the next entry from the size of the parts.
        return (
            end - orig_offs,
            [self._get(orig_offs, np.uint8, end - orig_offs)],
            [0],
            [gguf.GGUFValueType.ARRAY],
        )

    def _after_strings(self, offset: int, count: int) -> int:
        data = self.data.data
        try:
            for _ in range(count):
                offset += _LENGTH.size + _LENGTH.unpack_from(data, offset)[0]
        except (struct.error, OverflowError):
            self._check_header(offset + _LENGTH.size)
        return offset

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        extents = []
        for field in fields:
            *_, sizes, code, place = field.parts
            name, shape, offset = (
                shown(field.name),
                tuple(sizes[::-1][: _MAX_RANK + 1].tolist()),
                int(place[0]),
            )
            type_name = _TYPE_NAMES.get(int(code[0]), f"number {code[0]}")
            if type_name not in (*FLOAT_TYPES, *BLOCK_TYPES):
                raise UnsupportedModel(
                    f"the tensor {name} in {self._path.name} is of type {type_name}, which is not supported; "
                    f"use a file that has only {', '.join((*FLOAT_TYPES, *BLOCK_TYPES))}, "
                    "as those named Q8_0 or Q4_K_M do"
                )
            if field.name in self.located:
                raise ValueError(f"it has two tensors named {name}")
            if not 0 < len(shape) <= _MAX_RANK or 0 in shape or offset % int(self.alignment):
                raise ValueError(f"the tensor {name} has an impossible shape or place")
            offset += int(start_offs)
            tensor = self.located[field.name] = in_file(self._path, offset, type_name, shape)
            extents.append((offset, offset + math.prod(tensor.stored_shape) * tensor.dtype.itemsize, name))
            self._check_end(extents[-1][1], f"the tensor {name}")
        for (_, end, name), (start, _, following) in itertools.pairwise(sorted(extents)):
            if end > start:
                raise ValueError(f"the tensors {name} and {following} overlap")


class _Metadata(Mapping[str, Any]):
    """The metadata as plain values. An array is read, as a list, when it is first asked for."""

    def __init__(self, path: Path, reader: _BoundedReader) -> None:
        self._path = path
        self._values: dict[str, Any] = {}
        for key, field in reader.fields.items():
            if field.types == [gguf.GGUFValueType.ARRAY]:
                self._values[key] = reader.arrays[
                    field.offset + sum(part.nbytes for part in field.parts[:-1])
                ]
            elif not key.startswith("GGUF."):  # The library's own entries repeat the header.
                self._values[key] = field.contents()

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self._values[key], _SkippedArray):
            try:
                value = self._values[key] = self._read(value)
            except (OSError, ValueError, struct.error) as error:
                raise _damaged(self._path, error) from None
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def _read(self, array: _SkippedArray) -> list[Any]:
        with self._path.open("rb") as file:
            file.seek(array.offset)
            data = file.read(array.size)
        if array.item_type != gguf.GGUFValueType.STRING:
            dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[array.item_type]).newbyteorder("<")
            return list(np.frombuffer(data, dtype, array.items).tolist())
        texts, end = [], 0
        for _ in range(array.items):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            texts.append(data[start:end].decode())
        return texts
