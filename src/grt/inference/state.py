"""Manages state: outputs that the TEE feeds back as inputs of the next run, such as an RNN's hidden state.

The values stay in the TEE. For `ModelRunner`, this module checks which outputs feed which inputs, uploads
the initial values, and notices when the TEE no longer holds them.
"""

import io
from collections.abc import Mapping, Sequence, Set
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from client_tee.protocol.commands import IoMap
from gpuspec.shaders import Shape
from gpuspec.sizes import lower, upper, varies
from grt.errors import GpuError, InputError
from grt.model import Split, SplittableModel, ValueInfo
from grt.model.inputs import conform_to
from grt.tee.client import Tee, io_map
from grt.tensors.arrays import Array, as_array, listing, require_known, shape_text


class State:
    """The host's view of a model's state. It is never lost silently: a run after its loss is refused."""

    def __init__(self, model: SplittableModel, feedback: Mapping[str, str]) -> None:
        self.feedback = dict(feedback)  # the input that each output becomes
        self.inputs = set(feedback.values())
        self.initial: dict[str, Array] = {}  # by input name; the other inputs start as zeros
        self.shapes: dict[str, Shape] = {}  # that the next run starts with, as far as they are known
        self._saved: dict[str, Array] = {}  # what `save` has fetched
        self._live: Split | None = None  # the split whose state is in the TEE, once it has been uploaded
        require_known("output", feedback, [info.name for info in model.outputs])
        require_known("input", feedback.values(), [info.name for info in model.inputs])
        if len(self.inputs) < len(feedback):
            raise InputError("two outputs cannot become the same input; name each input once")

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def reset(self, values: Mapping[str, ArrayLike]) -> None:
        """Makes the next run start from these values, and from zeros for the other state inputs."""
        self.initial = copied_values(values, self.inputs)
        self.shapes = {name: value.shape for name, value in self.initial.items()}
        self._saved = {}
        self._live = None

    def io_maps(self, split: Split) -> list[IoMap]:
        """Checks that each output fits its input, and returns what the TEE is to transfer and feed back."""
        inputs = {info.name: info for info in split.inputs}
        outputs = {info.name: info for info in split.outputs}
        for source, target in self.feedback.items():
            if target not in inputs:
                raise InputError(f"input {target!r} cannot be both pinned and state; choose one")
            produced, expected = _describe_type(outputs[source]), _describe_type(inputs[target])
            if not _may_fit(outputs[source], inputs[target]):
                raise InputError(
                    f"output {source!r} ({produced}) cannot become input {target!r} ({expected}); "
                    "give a range for each dimension in which the state grows"
                )
        sent = [name for name in inputs if name not in self.inputs]
        returned = [name for name in outputs if name not in self.feedback]
        return [io_map(split, sent, returned, self.feedback)]

    def require_intact(self, tee: Tee, keeps_split: bool) -> None:
        """Refuses a run if the state has been lost, or if the run would lose it by changing the split."""
        if self._live and tee.loaded is not self._live:
            raise GpuError(
                "the session's state was lost, since its TEE no longer holds the model; "
                "call reset_state, and start again"
            )
        if self._live and not keeps_split:
            raise InputError(
                "the inputs' shapes have changed, which would lose the state; call reset_state first"
            )

    def initial_values(self, split: Split, fed: Mapping[str, Shape]) -> dict[str, Array]:
        """Returns what `first_values` does for a run whose other inputs have the `fed` shapes."""
        return first_values(split.inputs, self.inputs, self._saved or self.initial, {**fed, **self.shapes})

    def start(self, split: Split, tee: Tee, fed: Mapping[str, Shape]) -> None:
        """Uploads the initial state, unless the TEE already holds live state."""
        if self.inputs and not self._live:
            values = self.initial_values(split, fed)
            tee.put_state(list(values.values()))
            self.shapes = {name: value.shape for name, value in values.items()}
            self._saved = {}
            self._live = split

    def note_run(self, tee: Tee) -> None:
        """Follows the shapes of the state, which a run with a size table may have changed."""
        if self._live and tee.output_shapes:
            for info, shape in zip(self._live.outputs, tee.output_shapes, strict=True):
                if info.name in self.feedback:
                    self.shapes[self.feedback[info.name]] = shape

    def save(self, tee: Tee) -> None:
        """Fetches live state from the TEE, so that it can go on under another recording."""
        if not self._live:
            return
        infos = [info for info in self._live.inputs if info.name in self.inputs]
        self._saved = {info.name: np.empty(self.shapes[info.name], info.dtype) for info in infos}
        data = io.BytesIO(tee.get_state(sum(value.nbytes for value in self._saved.values())))
        for value in self._saved.values():
            data.readinto(value.reshape(-1).view(np.uint8).data)
        self._live = None


def copied_values(values: Mapping[str, ArrayLike], state: Set[str]) -> dict[str, Array]:
    """Returns copies of a user's values for the inputs that are `state`, and refuses any for another."""
    if unknown := values.keys() - state:
        raise InputError(
            f"input {listing(unknown)} is not state; the state inputs are {listing(sorted(state))}"
        )
    return {name: as_array(name, value).copy() for name, value in values.items()}


def first_values(
    inputs: Sequence[ValueInfo], state: Set[str], given: Mapping[str, Array], shapes: Mapping[str, Shape]
) -> dict[str, Array]:
    """Returns the `given` value or zeros for each state input, in the model's order and as the GPU takes it.

    Where a range applies, zeros get the size of an input that shares it, or else its least size.
    """
    sizes = {
        allowed: size
        for info in inputs
        for allowed, size in zip(cast(Shape, info.shape), shapes.get(info.name, ()), strict=False)
        if varies(allowed)
    }
    infos = [info for info in inputs if info.name in state]
    zeros = {
        info.name: np.zeros([sizes.get(size, lower(size)) for size in cast(Shape, info.shape)], info.dtype)
        for info in infos
    }
    return dict(zip(zeros, conform_to({**zeros, **given}, infos), strict=True))


def _may_fit(output: ValueInfo, target: ValueInfo) -> bool:
    """Returns whether an output has its input's type, and in some runs its shape."""
    produced, expected = cast(Shape, output.shape), cast(Shape, target.shape)
    return (output.dtype, len(produced)) == (target.dtype, len(expected)) and all(
        lower(size) <= upper(allowed) and lower(allowed) <= upper(size)
        for size, allowed in zip(produced, expected, strict=True)
    )


def _describe_type(info: ValueInfo) -> str:
    return f"{info.dtype} {shape_text(info.shape or ())}"
