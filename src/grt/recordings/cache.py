"""The recordings that the home keeps, one for each skeleton and way of submitting its jobs.

Each file appears whole or not at all, and the TEE verifies what it is given. So processes need no lock:
at worst two of them make the same recording.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import msgspec

from gpushim.messages import DEFAULT_DRIVER
from gpuspec.shaders import Shape
from grt.errors import InputError
from grt.files import read_file, whole_file
from grt.home.folder import Home

if TYPE_CHECKING:
    from grt.model import Model, Split
    from grt.recordings.recording import Recording, RecordOptions

LABEL_VERSION = 1

_MAX_LABEL_SIZE = 4 << 20
_MAX_NAMED = 12


class CacheLabel(msgspec.Struct, frozen=True):
    """Says what a recording is for. A recording works without it."""

    version: int
    model: str
    shapes: dict[str, tuple[int, ...]]
    pins: tuple[str, ...]
    input_spec: bytes = msgspec.field(name="signature")

    def inputs(self) -> str:
        shapes = (f"{name}={'x'.join(map(str, shape))}" for name, shape in self.shapes.items())
        return " ".join([*shapes, *(f"{name} pinned" for name in self.pins)]) or "no inputs"


class CacheEntry(NamedTuple):
    path: Path
    size: int
    last_used: float
    label: CacheLabel | None

    def remove(self) -> None:
        try:
            self.path.unlink(missing_ok=True)
            self.path.with_suffix(".json").unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot remove {self.path}: {error.strerror}; check its folder") from None


class RecordingCache:
    def __init__(self, home: Home) -> None:
        self._home = home

    def path(self, skeleton: bytes, options: RecordOptions) -> Path:
        """All modes give the same recording, so the mode is no part of the name."""
        return self._home.recordings / f"{_key(skeleton)}-{options.driver}-{options.chain}.grt"

    def any_for(self, skeleton: bytes, driver: str) -> list[Path]:
        """All drivers compute the same, but whoever asks for another than the default means that one."""
        pattern = "*" if driver == DEFAULT_DRIVER else f"{driver}-[0-9]*"
        return sorted(self._home.recordings.glob(f"{_key(skeleton)}-{pattern}.grt"))

    def store(self, recording: Recording, model_name: str, split: Split, options: RecordOptions) -> None:
        from gpustack.skeleton import decode

        path = self.path(split.skeleton, options)
        shapes = {port.name: cast(Shape, port.shape) for port in split.inputs}
        name = model_name.encode(errors="backslashreplace").decode()
        label = CacheLabel(LABEL_VERSION, name, shapes, tuple(split.pins), decode(split.skeleton).input_spec)
        with whole_file(path.with_suffix(".json")) as file:
            file.write(msgspec.json.encode(label))
        recording.save(path)

    def entries(self) -> list[CacheEntry]:
        """The most recently used come first."""
        entries = []
        for path in self._home.recordings.glob("*.grt"):
            with contextlib.suppress(FileNotFoundError):  # another process may be pruning
                status = path.stat()
                entries.append(CacheEntry(path, status.st_size, status.st_mtime, _label(path)))
        return sorted(entries, key=lambda entry: -entry.last_used)

    def entries_for(self, model: Model) -> Iterator[CacheEntry]:
        names = {port.name for port in model.inputs}
        for entry in self.entries():
            if entry.label and {*entry.label.shapes, *entry.label.pins} == names:
                with contextlib.suppress(InputError):
                    if entry.path.name.startswith(_key(model.split_as(entry.label.input_spec).skeleton)):
                        yield entry

    def describe(self, model: Model) -> str:
        """For a user whose shapes are not among them."""
        found: dict[str, None] = {}
        for entry in self.entries_for(model):
            if len(found) == _MAX_NAMED:
                found["and more"] = None
                break
            found[entry.label.inputs() if entry.label else ""] = None
        return f"this model is cached for: {'; '.join(found)}" if found else ""


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _key(skeleton: bytes) -> str:
    return hashlib.sha256(skeleton).hexdigest()[:32]


def _label(path: Path) -> CacheLabel | None:
    try:
        label = msgspec.json.decode(
            read_file(path.with_suffix(".json"), _MAX_LABEL_SIZE, "label"), type=CacheLabel
        )
    except (InputError, ValueError):
        return None
    return label if label.version == LABEL_VERSION else None
