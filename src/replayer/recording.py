"""Defines the body of a recording: what the recorder signs, and what the TEE replays.

The body holds the GPU's actions and the addresses of the tensors. It holds no weights, so retrained weights
need no new recording.

Users keep recordings: add fields with defaults, and never change one's meaning.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated

import msgspec

from gpuspec.shaders import ITEM_SIZES
from gpuspec.size_table import CELL_SIZE, NO_LIMIT, TableLayout
from replayer.actions import Action

STATUS_SIZE = 4  # bytes in the flag at `RecordingBody.status_address`
MAX_TEXT = 200
MAX_TENSORS = 100_000  # of weights, of inputs and of outputs

# Only printable ASCII is allowed, because this text may reach a terminal.
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT, pattern=r"\A[ -~]*\Z")]


class TensorBinding(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """The physical address, type and shape of a weight, an input or an output.

    If the shape varies, this one has a single axis, of the most elements, and the size table has the real
    one.
    """

    address: int
    dtype: Text
    shape: tuple[Annotated[int, msgspec.Meta(le=NO_LIMIT)], ...]

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


_Bindings = Annotated[tuple[TensorBinding, ...], msgspec.Meta(max_length=MAX_TENSORS)]


class TableBinding(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """The physical address and the layout of the size table."""

    address: int
    layout: TableLayout

    @property
    def size(self) -> int:
        return self.layout.cells * CELL_SIZE


class Segment(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """A recording's actions for one submission, or for its set-up or teardown.

    A layer's segment leaves the GPU as it found it.
    """

    label: Text
    jobs: int
    actions: tuple[Action, ...]
    # These two serve only debugging. For each action, `function_numbers` says which of the driver's
    # `functions` made it, counting from 1, or holds 0 if none did.
    functions: tuple[Text, ...] = ()
    function_numbers: tuple[int, ...] = ()


class RecordingBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A recording of one model for one device, without its signature."""

    device: Text
    sku: Text
    driver: Text
    stack_measurement: Text
    skeleton_hash: Text
    memory_needed: Annotated[int, msgspec.Meta(ge=0)]  # of the secure memory, from its start
    input_spec: bytes = msgspec.field(name="signature")  # input shapes and pins; only the host reads it
    weights: _Bindings
    inputs: _Bindings
    outputs: _Bindings
    status_address: int | None  # where a shader sets a flag when it has clamped a bad index
    setup: Segment  # runs once per load, with the weights in place
    layers: tuple[Segment, ...]  # these run once per inference
    teardown: Segment
    entries: tuple[int, ...] = ()  # the first layer of each entry point; entry point 0 is omitted
    size_table: TableBinding | None = None  # only in version 2
    settled: bool = False  # was made on a settled GPU (see `replayer.settling`); only in version 2

    @property
    def version(self) -> int:
        """The earliest version of the file that can hold this body."""
        return 2 if self.size_table or self.settled else 1

    @property
    def entry_layers(self) -> list[range]:
        """The range of layers of each entry point. An entry point runs without the layers before it."""
        bounds = (0, *self.entries, len(self.layers))
        return [range(start, stop) for start, stop in itertools.pairwise(bounds)]

    def segments(self) -> Iterator[tuple[str, Segment]]:
        """Yields every segment in order, with the name that messages use for it."""
        yield "set-up", self.setup
        for number, layer in enumerate(self.layers):
            yield f"layer {number} ({layer.label})", layer
        yield "teardown", self.teardown

    @property
    def jobs(self) -> int:
        return sum(segment.jobs for _, segment in self.segments())
