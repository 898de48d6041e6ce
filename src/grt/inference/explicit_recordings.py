"""The recordings that a user gives a session, in place of the cache and a recorder."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from grt.errors import InputError
from grt.files import StrPath
from grt.inference.state import State
from grt.model import Model, Split
from grt.model.inputs import conform
from grt.recordings.recording import Recording
from grt.tee.client import Tee
from grt.tensors.arrays import Array, shape_text

RecordingSources = Recording | StrPath | Sequence[Recording | StrPath]


class ExplicitRecordings:
    def __init__(
        self, sources: RecordingSources, model: Model, pins: Mapping[str, Array], state: State, tee: Tee
    ) -> None:
        """Loads each in turn, so that one which does not fit the model is refused now."""
        self._held = state.inputs
        self._splits: list[tuple[Recording, Split]] = []
        for recording in _read(sources):
            split = model.split_as(tee.open(recording.data))
            _require_pins(split, pins)
            tee.load(split, state.io_maps(split))
            self._splits.append((recording, split))

    def choose(self, feeds: Mapping[str, Array]) -> tuple[Recording, Split, list[Array]]:
        """The first that fits, and the inputs as it takes them."""
        for recording, split in self._splits:
            try:
                return recording, split, conform(feeds, split, self._held)
            except InputError as error:
                if len(self._splits) == 1:
                    raise
                reason = str(error)
        shapes = "; ".join(_shapes(split) for _, split in self._splits)
        raise InputError(f"no recording fits: {reason} (the recordings are for: {shapes})")


def _read(sources: RecordingSources) -> list[Recording]:
    several = [sources] if isinstance(sources, Recording | str | os.PathLike) else list(sources)
    if not several:
        raise InputError("the list of recordings is empty; give at least one, or None")
    return [each if isinstance(each, Recording) else Recording.load(each) for each in several]


def _require_pins(split: Split, pins: Mapping[str, Array]) -> None:
    """A recording has its pins built in."""
    for name, value in pins.items():
        if name not in split.pins or not np.array_equal(value.ravel(), split.pins[name].ravel()):
            raise InputError(f"the recording does not pin {name!r} to that value; record the model with it")


def _shapes(split: Split) -> str:
    return " ".join(f"{port.name}={shape_text(port.shape or ())}" for port in split.inputs)
