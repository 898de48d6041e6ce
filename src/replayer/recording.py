"""The body of a recording. It holds no weights, so retrained weights need no new recording.

Users keep recordings: add fields with defaults, and never change one's meaning.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated

import msgspec

from gpuspec.shaders import ITEM_SIZES
from replayer.actions import Action

STATUS_SIZE = 4
MAX_TEXT = 200

Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT, pattern=r"\A[ -~]*\Z")]  # it may reach a terminal


class TensorBinding(msgspec.Struct, array_like=True, frozen=True):
    """Where a weight, an input or an output lies in physical memory."""

    address: int
    dtype: Text
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Segment(msgspec.Struct, array_like=True, frozen=True):
    """One submission. It leaves the GPU as it found it."""

    label: Text
    jobs: int
    actions: tuple[Action, ...]
    # For people only: the driver's functions, and for each action one's number from 1, or 0 for none.
    functions: tuple[Text, ...] = ()
    function_numbers: tuple[int, ...] = ()


class RecordingBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    device: Text
    sku: Text
    driver: Text
    stack_measurement: Text
    skeleton_hash: Text
    memory_needed: int  # how much of the secure memory the stack allocated, from its start
    input_spec: bytes = msgspec.field(
        name="signature"
    )  # the model's input shapes and pins; only the host reads it
    weights: tuple[TensorBinding, ...]
    inputs: tuple[TensorBinding, ...]
    outputs: tuple[TensorBinding, ...]
    status_address: int | None  # of the flag that a kernel sets when it has clamped a bad index
    setup: Segment  # once per load, with the weights in place
    layers: tuple[Segment, ...]  # once per inference
    teardown: Segment
    entries: tuple[int, ...] = ()  # layers at which a part starts that runs without those before it

    @property
    def parts(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise((0, *self.entries, len(self.layers)))))

    def segments(self) -> Iterator[tuple[str, Segment]]:
        """Every segment in order, with the name by which messages point to it."""
        yield "set-up", self.setup
        for number, layer in enumerate(self.layers):
            yield f"layer {number} ({layer.label})", layer
        yield "teardown", self.teardown

    @property
    def jobs(self) -> int:
        return sum(segment.jobs for _, segment in self.segments())
