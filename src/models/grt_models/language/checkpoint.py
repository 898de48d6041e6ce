"""Which of a Hugging Face model's files hold its weights, and the tensors in them."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grt_models.language.settings import ModelSettings, UnsupportedModel, shown

Find = Callable[[str], Path | None]  # from a file's name to its path, if the model has such a file

MAX_SIZE = 2000 << 20  # an ONNX model in one piece holds 2 GiB
MAX_SHARDS = 1000

_INDEX_SUFFIX = ".safetensors.index.json"
_LENGTH_SIZE = 8  # A safetensors file starts with the length of its JSON header, in this many bytes.


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise UnsupportedModel(
            f"the weights are above {MAX_SIZE >> 20} MiB in single precision; use a smaller model"
        )


def weight_files(find: Find, config: ModelSettings) -> list[Path]:
    """The files that transformers would read: a single one if there is one, or else those in the index."""
    if chosen := config.get("transformers_weights"):
        path = _named_file(find, chosen, config.file)
    elif usual := find("model.safetensors") or find(f"model{_INDEX_SUFFIX}"):
        path = usual
    else:
        raise UnsupportedModel(
            f"the model has neither model.safetensors nor model{_INDEX_SUFFIX}; "
            "save its weights in that format with transformers' save_pretrained"
        )
    if not path.name.endswith(_INDEX_SUFFIX):
        return [path]
    index = ModelSettings.read(path)
    names = sorted(set(map(str, index.section("weight_map").values.values())))
    if not 0 < len(names) <= MAX_SHARDS:
        raise index.invalid("weight_map", f"a map from weights to at most {MAX_SHARDS} files")
    return [_named_file(find, name, index.file) for name in names]


def _named_file(find: Find, name: object, named_by: str) -> Path:
    path = PurePosixPath(str(name))
    if path.is_absolute() or ".." in path.parts or not path.name.endswith((".safetensors", _INDEX_SUFFIX)):
        raise UnsupportedModel(
            f"{named_by} names {shown(name)}, which is not a safetensors file in the model's folder; "
            "get a fresh copy"
        )
    if not (found := find(str(path))):
        raise UnsupportedModel(f"{named_by} names {shown(name)}, which is missing; get a fresh copy")
    return found


def _read_tensors(file: Path) -> dict[str, dict[str, Any]]:
    """Returns the `dtype`, `shape` and `data` of each tensor in a safetensors file.

    The library only validates the file. It would copy each tensor, and it panics if memory runs out there,
    where Python raises MemoryError.
    """
    import safetensors

    try:
        with safetensors.safe_open(file, framework="numpy"):
            pass
        contents = memoryview(file.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UnsupportedModel(f"cannot read {file} ({error}); get a fresh copy") from None
    header_end = _LENGTH_SIZE + int.from_bytes(contents[:_LENGTH_SIZE], "little")
    header = json.loads(bytes(contents[_LENGTH_SIZE:header_end]))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        data = contents[header_end + start : header_end + end]
        tensors[name] = {"dtype": entry["dtype"], "shape": entry["shape"], "data": data}
    return tensors


class Checkpoint:
    def __init__(self, files: Sequence[Path]) -> None:
        self._tensors: dict[str, Any] = {}
        check_size(sum(file.stat().st_size for file in files))
        for file in files:
            for name, tensor in _read_tensors(file).items():
                if self._tensors.setdefault(name, tensor) != tensor:
                    raise UnsupportedModel(
                        f"two shards hold different values of {shown(name)}; get a fresh copy"
                    )
        check_size(4 * sum(math.prod(tensor["shape"]) for tensor in self._tensors.values()))

    def find(self, name: str) -> str | None:
        """Files differ in whether they name the body of the model."""
        return next(filter(self._tensors.__contains__, (name, f"model.{name}", f"transformer.{name}")), None)

    def read(self, name: str) -> NDArray[np.float32]:
        tensor = self._tensor(name)
        if tensor["dtype"] == "BF16":  # the upper half of a float32
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif tensor["dtype"] in ("F16", "F32"):
            values = np.frombuffer(tensor["data"], "<f2" if tensor["dtype"] == "F16" else "<f4").astype(
                np.float32
            )
        else:
            raise UnsupportedModel(f"{name} is of type {tensor['dtype']}; use a model that is not quantised")
        return values.reshape(tensor["shape"])

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensor(name)["shape"])

    def rows(self, name: str) -> int:
        return math.prod(self.shape(name)[:1])

    def _tensor(self, name: str) -> Any:
        if (key := self.find(name)) is None:
            raise UnsupportedModel(f"the model has no weight {name}; get a fresh copy")
        return self._tensors[key]
