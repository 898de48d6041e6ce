"""Holds the recordings that a user names, with `Session(recording=...)` or `grt replay`.

They take the place of the cache and the recorder: inputs that fit none of them are refused.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence, Set

from gpuspec.shaders import Shape
from grt.errors import InputError
from grt.files import StrPath
from grt.model import Split, SplittableModel
from grt.model.inputs import conform, explain_misfit, unmatched_pins
from grt.recordings.recording import Recording
from grt.tensors.arrays import Array, shape_text

RecordingSources = Recording | StrPath | Sequence[Recording | StrPath]


def read_recordings(sources: RecordingSources) -> list[Recording]:
    """Returns one or several recordings as a list, and reads those that are given as paths."""
    listed = [sources] if isinstance(sources, Recording | str | os.PathLike) else list(sources)
    if not listed:
        raise InputError("the list of recordings is empty; give at least one, or None")
    return [source if isinstance(source, Recording) else Recording.load(source) for source in listed]


class ExplicitRecordings:
    """Recordings of one model, each with the model split for that recording's input shapes and pins."""

    def __init__(self, model: SplittableModel, pins: Mapping[str, Array], state_inputs: Set[str]) -> None:
        self._model = model
        self._pins = pins
        self._state_inputs = state_inputs
        self._splits: list[tuple[Recording, Split]] = []

    def add(self, recording: Recording, input_spec: bytes) -> Split:
        """Adds a recording whose input spec the TEE has verified, and returns the model split to match."""
        split = self._model.split_as(input_spec)
        if unmatched := unmatched_pins(split, self._pins):
            raise InputError(
                f"the recording does not pin {unmatched[0]!r} to that value; record the model with it"
            )
        self._splits.append((recording, split))
        return split

    def pinned_inputs(self) -> set[str]:
        """Returns the names of the inputs that any of the recordings pins."""
        return {name for _, split in self._splits for name in split.pins}

    def choose(
        self, feeds: Mapping[str, Array], shapes: Mapping[str, Shape], loaded: Split | None
    ) -> tuple[Recording, Split, list[Array]]:
        """Returns a recording that fits `feeds`, its split, and the inputs as the GPU takes them.

        That is the `loaded` one if it fits, and else the first that does. `shapes` include the state's.
        """
        for recording, split in sorted(self._splits, key=lambda pair: pair[1] is not loaded):
            try:
                self._require_recorded_shapes(split, shapes)
                return recording, split, conform(feeds, split, self._state_inputs)
            except InputError as error:
                if len(self._splits) == 1:
                    raise
                reason = str(error).partition("; record for")[0]
        recorded = "; ".join(_describe_shapes(split) for _, split in self._splits)
        raise InputError(f"no recording fits: {reason} (the recordings are for: {recorded})")

    def with_room(
        self, needed: Mapping[str, int], feeds: Mapping[str, Array], shapes: Mapping[str, Shape]
    ) -> tuple[Recording, Split] | None:
        """Returns the first recording that fits `feeds` and whose bounds are at least those `needed`."""
        for recording, split in self._splits:
            has_room = all(split.bounds.get(name, size) >= size for name, size in needed.items())
            if has_room and not explain_misfit(split.inputs, shapes):
                with contextlib.suppress(InputError):  # It pins other values.
                    conform(feeds, split, self._state_inputs)
                    return recording, split
        return None

    def _require_recorded_shapes(self, split: Split, shapes: Mapping[str, Shape]) -> None:
        """Refuses a shape that the model allows but the recording lacks, since recording again would help."""
        misfit = explain_misfit(split.inputs, shapes)
        if misfit and all(
            info.admits(shapes[info.name]) for info in self._model.inputs if info.name in shapes
        ):
            if split.sealed:
                raise InputError(f"{misfit}; seal the weights again for a range of shapes, and record those")
            raise InputError(f"{misfit}; record for that shape too, or for a range of shapes")


def _describe_shapes(split: Split) -> str:
    return " ".join(f"{info.name}={shape_text(info.shape or ())}" for info in split.inputs)
