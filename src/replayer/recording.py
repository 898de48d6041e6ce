"""The body of a recording. It holds no weights, so retrained weights need no new recording.

Users keep recordings: add fields with defaults, and never change one's meaning.
"""

import math
from collections.abc import Iterator

import msgspec

from gpuspec.shaders import ITEM_SIZES
from replayer.actions import Action

STATUS_SIZE = 4


class Binding(msgspec.Struct, array_like=True, frozen=True):
    """Where a weight, an input or an output lies in physical memory."""

    address: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Segment(msgspec.Struct, array_like=True, frozen=True):
    """One submission. It leaves the GPU as it found it."""

    label: str
    jobs: int
    actions: tuple[Action, ...]


class Recording(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    device: str
    sku: str
    driver: str
    stack_measurement: str
    skeleton_hash: str
    signature: bytes  # the model's input shapes and pins; only the host reads it
    weights: tuple[Binding, ...]
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    status_address: int | None  # of the flag that a kernel sets when it has clamped a bad index
    setup: Segment  # once per load
    layers: tuple[Segment, ...]  # once per inference
    teardown: Segment

    def segments(self) -> Iterator[tuple[str, Segment]]:
        """Every segment in order, with the name by which messages point to it."""
        yield "set-up", self.setup
        for number, layer in enumerate(self.layers):
            yield f"layer {number} ({layer.label})", layer
        yield "teardown", self.teardown

    @property
    def jobs(self) -> int:
        return sum(segment.jobs for _, segment in self.segments())
