"""Finds the files that hold a Hugging Face model's weights, and the tensors in them."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from grt_models.language.settings import ModelSettings, UnsupportedModel, shown
from grt_models.language.tensors import BLOCK_TYPES, FLOAT_TYPES, StoredTensor, in_file

Find = Callable[[str], Path | None]  # from a file's name to its path, if the model has such a file

MAX_SHARDS = 1000

_INDEX_SUFFIX = ".safetensors.index.json"
# Files differ in whether they name the body of the model, and the part of it that is for text.
PREFIXES = (
    "",
    "model.",
    "transformer.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
)
_LENGTH_SIZE = 8  # A safetensors file starts with the length of its JSON header, in this many bytes.


def in_folder(folder: Path) -> Find:
    """Returns a function that finds the files of this folder."""
    return lambda name: folder / name if (folder / name).is_file() else None


def weight_files(find: Find, config: ModelSettings) -> list[Path]:
    """Returns the files that transformers would read: the single one, or else those in the index."""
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


def read_safetensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    """Returns the tensors in a model's shards, and reads only those that two shards hold."""
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in _tensors_in(file).items():
            first = tensors.setdefault(name, tensor)
            comparable = {first.type, tensor.type} <= FLOAT_TYPES.keys() and tensor.shape
            if first is not tensor and comparable and not first.equals(tensor):
                raise UnsupportedModel(f"two shards hold different values of {shown(name)}; get a fresh copy")
    return tensors


def _tensors_in(path: Path) -> dict[str, StoredTensor]:
    """The library only validates the file, since it reads through a memory map, and has no bfloat16."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(_LENGTH_SIZE), "little")
            header = json.loads(file.read(size))
    except (OSError, safetensors.SafetensorError) as error:
        raise UnsupportedModel(f"cannot read {path} ({error}); get a fresh copy") from None
    header.pop("__metadata__", None)
    return {
        name: in_file(path, _LENGTH_SIZE + size + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))
        for name, it in header.items()
    }


class Checkpoint:
    """A model's tensors by name. `described_by` names the file whose settings imply their shapes."""

    def __init__(self, tensors: Mapping[str, StoredTensor], described_by: str) -> None:
        self._tensors, self._described_by = tensors, described_by
        self.unused = dict.fromkeys(tensors)

    def find(self, name: str) -> str | None:
        return next(filter(self._tensors.__contains__, (prefix + name for prefix in PREFIXES)), None)

    def tensor(self, name: str, *shape: int | None) -> StoredTensor:
        """Returns a tensor that must have this shape, in which None stands for any size but zero."""
        if (key := self.find(name)) is None:
            raise UnsupportedModel(f"the model has no weight {name}; get a fresh copy")
        if (tensor := self._tensors[key]).type not in (*FLOAT_TYPES, *BLOCK_TYPES):
            raise UnsupportedModel(f"{name} is of type {tensor.type}; use a model that is not quantised")
        if len(tensor.shape) != len(shape) or not all(
            found and size in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join(str(size or "N") for size in shape)
            raise UnsupportedModel(
                f"{name} has the shape {list(tensor.shape)}, but the settings in {self._described_by} imply "
                f"[{wanted}]; get a fresh copy"
            )
        self.unused.pop(key, None)
        return tensor

    def vector(self, name: str, size: int) -> StoredTensor:
        """Returns a vector in single precision."""
        if (tensor := self.tensor(name, size)).type not in FLOAT_TYPES:
            raise UnsupportedModel(
                f"the vector {name} is of type {tensor.type}; use a file in which only matrices are quantised"
            )
        return tensor.widened()
