"""A user's ONNX model, on the host. Anything wrong with one raises `grt.errors.InputError`."""

from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType

from numpy.typing import ArrayLike

from gpustack import skeleton
from gpustack.skeleton import FixedInput, SkeletonError
from grt.errors import InputError
from grt.model.flatten.walk import refuse_oversized, refuse_unsupported
from grt.model.load.graph import Metadata, ModelSource, OnnxGraph, read_graph
from grt.model.load.io import ValueInfo, resolve_inputs
from grt.model.split import Split, split_graph


class Model:
    def __init__(self, graph: OnnxGraph) -> None:
        if graph.obstacles:
            raise InputError(graph.obstacles[0])
        self._graph = graph
        self.inputs: tuple[ValueInfo, ...] = graph.inputs
        self.outputs: tuple[ValueInfo, ...] = graph.outputs
        self.metadata: Metadata = graph.metadata

    @classmethod
    def load(cls, source: ModelSource) -> "Model":
        """Weights are not copied out of a ModelProto or external data, which must stay as they are."""
        return cls(read_graph(source))

    def require_inputs(self, given: Set[str]) -> None:
        """`split` would report a missing input as a shape that is still open."""
        names = [port.name for port in self.inputs]
        if given <= set(names) and (missing := [name for name in names if name not in given]):
            takes = ", ".join(map(repr, names))
            raise InputError(f"input {missing[0]!r} is missing; the model takes {takes}")

    def split(
        self,
        shapes: Mapping[str, Sequence[int]] = MappingProxyType({}),
        dims: Mapping[str, int] = MappingProxyType({}),
        pins: Mapping[str, ArrayLike] = MappingProxyType({}),
        entries: Sequence[Sequence[str]] = (),
    ) -> Split:
        """For inputs of these shapes, named dimensions of these sizes, and inputs fixed to these values.

        `entries` divide the outputs among parts that can run alone.
        """
        refuse_oversized(self._graph, pins)
        refuse_unsupported(self._graph)
        settled = resolve_inputs(self.inputs, shapes, dims, pins)
        try:
            return self._split(tuple(map(settled.binding, self.inputs)), entries)
        except InputError as error:
            notes = (
                f" (the inputs give {name!r} the sizes {sizes})" for name, sizes in settled.disputed.items()
            )
            error.args = (f"{error}{''.join(notes)}",)
            raise

    def split_as(self, input_spec: bytes) -> Split:
        """With the shapes and pins of the skeleton that `signature` came from."""
        try:
            bindings = skeleton.decode_input_spec(input_spec)
        except SkeletonError as error:
            raise InputError(f"the recording cannot be used: {error}; record the model again") from None
        try:
            if len(bindings) != len(self.inputs) or not all(
                port.dtype == binding.dtype and port.admits(binding.shape)
                for port, binding in zip(self.inputs, bindings, strict=True)
            ):
                raise InputError("its inputs differ in number, type or shape")
            return self._split(bindings)
        except InputError as error:
            raise InputError(f"the recording was made for another model: {error}") from None

    def _split(self, bindings: tuple[FixedInput, ...], entries: Sequence[Sequence[str]] = ()) -> Split:
        try:
            return split_graph(self._graph, bindings, entries)
        except SkeletonError as error:
            raise InputError(str(error)) from None
