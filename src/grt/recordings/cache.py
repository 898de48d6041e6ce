"""Keeps recordings in the home, so that `grt run` and `Session` record each set of shapes only once.

A file's name holds the hash of the skeleton (the model without weights or names), the driver, and the
number of jobs in each submission. A JSON label beside the file describes it for users. A hosted model's
recording is encrypted under the model's key, and its name holds a hash of the card's digest.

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
from gpuspec.sizes import varies
from grt.errors import InputError
from grt.files import read_file, whole_file
from grt.home.folder import Home

if TYPE_CHECKING:
    from grt.model import Split, SplittableModel, ValueInfo
    from grt.recordings.recording import Recording, RecordOptions

LABEL_VERSION = 2  # of a recording with ranges or bounds; any other has version 1

_MAX_LABEL_SIZE = 4 << 20
_MAX_DESCRIBED = 12


class CacheLabel(msgspec.Struct, frozen=True, omit_defaults=True):
    """A description of what a cached recording is for. The recording works without it."""

    version: int
    model: str
    shapes: dict[str, tuple[int | str, ...]]  # A range is text, such as "1..512".
    pins: tuple[str, ...]
    input_spec: bytes = msgspec.field(name="signature")
    hosted: bool = False  # The recording is sealed, and the label tells nothing of its inputs.

    def inputs(self) -> str:
        """Returns the shapes and pins as text, such as "x=1x3 size pinned"."""
        if self.hosted:
            return "sealed, for `grt host`"
        shapes = (f"{name}={'x'.join(map(str, shape))}" for name, shape in self.shapes.items())
        return " ".join([*shapes, *(f"{name} pinned" for name in self.pins)]) or "no inputs"

    def described_inputs(self) -> list[ValueInfo]:
        """Returns the inputs that are not pinned, as a split has them, or raises InputError."""
        from gpustack.skeleton import SkeletonError, decode_input_spec
        from grt.model import ValueInfo

        try:
            unpinned = [fixed for fixed in decode_input_spec(self.input_spec).inputs if fixed.pinned is None]
        except SkeletonError as error:
            raise InputError(str(error)) from None
        return [
            ValueInfo(name, fixed.dtype, fixed.shape)
            for name, fixed in zip(self.shapes, unpinned, strict=False)
        ]


class CacheEntry(NamedTuple):
    """A cached recording's file, with its label if that can be read."""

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
    """The recordings in one home's cache folder."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def path(self, skeleton: bytes, options: RecordOptions) -> Path:
        """Returns the path of this skeleton's recording. All modes give the same one, so they share it."""
        return self._home.recordings / f"{_key_of(skeleton)}-{options.driver}-{options.chain}.grt"

    def any_for(self, skeleton: bytes, driver: str) -> list[Path]:
        """Returns the paths of this skeleton's recordings, with any number of jobs in a submission.

        All drivers compute the same results, so for the default driver any driver's recording is included.
        A user who names another driver gets only that one's.
        """
        pattern = "*" if driver == DEFAULT_DRIVER else f"{driver}-[0-9]*"
        return sorted(self._home.recordings.glob(f"{_key_of(skeleton)}-{pattern}.grt"))

    def store(self, recording: Recording, model_name: str, split: Split, options: RecordOptions) -> None:
        """Writes a recording and its label, and raises InputError if it cannot."""
        path = self.path(split.skeleton, options)
        shapes = {
            info.name: tuple(str(size) if varies(size) else size for size in cast(Shape, info.shape))
            for info in split.inputs
        }
        version = LABEL_VERSION if split.has_ranges or split.bounds else 1
        label = CacheLabel(version, _encodable(model_name), shapes, tuple(split.pins), split.input_spec)
        _store(path, recording, label)

    def hosted_path(self, card_digest: str) -> Path:
        """Returns the path of the sealed recording of the hosted model with this card."""
        return self._home.recordings / f"hosted-{_key_of(card_digest.encode())}.grt"

    def store_hosted(self, recording: Recording, model_name: str, card_digest: str) -> None:
        """Writes a hosted model's sealed recording and its label, and raises InputError if it cannot."""
        label = CacheLabel(1, _encodable(model_name), {}, (), b"", hosted=True)
        _store(self.hosted_path(card_digest), recording, label)

    def entries(self) -> list[CacheEntry]:
        """Returns all the cached recordings, the most recently used first."""
        entries = []
        for path in self._home.recordings.glob("*.grt"):
            with contextlib.suppress(FileNotFoundError):  # another process may be pruning
                status = path.stat()
                entries.append(CacheEntry(path, status.st_size, status.st_mtime, _read_label(path)))
        return sorted(entries, key=lambda entry: -entry.last_used)

    def entries_for(self, model: SplittableModel) -> Iterator[CacheEntry]:
        """Yields the cached recordings of this model, for any shapes and pins."""
        names = {info.name for info in model.inputs}
        for entry in self.entries():
            if entry.label and {*entry.label.shapes, *entry.label.pins} == names:
                with contextlib.suppress(InputError):
                    if entry.path.name.startswith(_key_of(model.split_as(entry.label.input_spec).skeleton)):
                        yield entry

    def prefer_recorded(self, model: SplittableModel, split: Split) -> Split:
        """Returns `split`, or the first version of that split if only that one has a recording here."""
        from gpustack.skeleton import take_split_version

        _, first_spec = take_split_version(split.input_spec)
        if first_spec == split.input_spec or self.any_for(split.skeleton, DEFAULT_DRIVER):
            return split
        # Splitting takes time, so the labels are asked first.
        if any(not entry.label or entry.label.input_spec == first_spec for entry in self.entries()):
            with contextlib.suppress(InputError):
                first = model.split_as(first_spec)
                if self.any_for(first.skeleton, DEFAULT_DRIVER):
                    return first
        return split

    def labels_with_size_table(self, model: SplittableModel) -> list[CacheLabel]:
        """Returns the labels with ranges or bounds that may be this model's, the most recently used first."""
        names = {info.name for info in model.inputs}
        labels = (entry.label for entry in self.entries() if entry.label and entry.label.version > 1)
        return list(
            {label.input_spec: label for label in labels if {*label.shapes, *label.pins} == names}.values()
        )

    def describe(self, model: SplittableModel) -> str:
        """Returns text for an error that lists the shapes for which a model is cached, or "" if none."""
        found: dict[str, None] = {}
        for entry in self.entries_for(model):
            if len(found) == _MAX_DESCRIBED:
                found["and more"] = None
                break
            found[entry.label.inputs() if entry.label else ""] = None
        return f"this model is cached for: {'; '.join(found)}" if found else ""


def mark_used(path: Path) -> None:
    """Sets a recording's modification time, which the cache takes as the time of its last use."""
    with contextlib.suppress(OSError):
        os.utime(path)


def _key_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _encodable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _store(path: Path, recording: Recording, label: CacheLabel) -> None:
    with whole_file(path.with_suffix(".json")) as file:
        file.write(msgspec.json.encode(label))
    recording.save(path)


def _read_label(path: Path) -> CacheLabel | None:
    try:
        label = msgspec.json.decode(
            read_file(path.with_suffix(".json"), _MAX_LABEL_SIZE, "label"), type=CacheLabel
        )
    except (InputError, ValueError):
        return None
    return label if 1 <= label.version <= LABEL_VERSION else None
