"""Defines `Model`, a user's ONNX model on the host. Anything wrong with one raises `InputError`."""

import abc
from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike

from gpuspec.sizes import SizeVaries
from gpustack import skeleton
from gpustack.skeleton import FixedInput, OverMemoryLimit, SkeletonError
from grt.errors import InputError
from grt.model.flatten.bounds import DEFAULT_BOUNDS, EVERY_BOUND, Bounds
from grt.model.flatten.walk import TooLarge, refuse_oversized, refuse_unsupported
from grt.model.load.graph import LazyModel, Metadata, ModelSource, OnnxGraph, read_graph
from grt.model.load.input_shapes import Dims, Shapes, resolve_inputs
from grt.model.load.io import ValueInfo
from grt.model.split import Split, split_graph
from grt.tensors.arrays import listing, require_known

NOTHING: Mapping[str, Any] = MappingProxyType({})


class SplittableModel(abc.ABC):
    """What recording and running need of a model, whether its weights are plain or sealed."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    metadata: Metadata

    def require_inputs(self, given: Set[str]) -> None:
        """Refuses a missing input, which `split` would report as a shape that is still open."""
        names = [info.name for info in self.inputs]
        if given <= set(names) and (missing := [name for name in names if name not in given]):
            raise InputError(f"input {missing[0]!r} is missing; the model takes {listing(names)}")

    @abc.abstractmethod
    def split(
        self,
        shapes: Shapes = NOTHING,
        dims: Dims = NOTHING,
        pins: Mapping[str, ArrayLike] = NOTHING,
        *,
        bounds: Mapping[str, int] = NOTHING,
    ) -> Split:
        """Returns a split that serves these shapes, sizes of named dimensions, pinned values and bounds."""

    @abc.abstractmethod
    def split_as(self, input_spec: bytes) -> Split:
        """Splits the model as it was split for the skeleton that `input_spec` came from."""


class Model(SplittableModel):
    """An ONNX model that has been read, and that can be split for any shapes of its inputs."""

    def __init__(self, graph: OnnxGraph) -> None:
        if graph.obstacles:
            raise InputError(graph.obstacles[0])
        self._graph = graph
        self.inputs = graph.inputs
        self.outputs = graph.outputs
        self.metadata = graph.metadata

    @classmethod
    def load(cls, source: ModelSource | LazyModel) -> "Model":
        """Reads a model. Weights are not copied from a ModelProto or external data, so do not edit those."""
        return cls(read_graph(source))

    def split(
        self,
        shapes: Shapes = NOTHING,
        dims: Dims = NOTHING,
        pins: Mapping[str, ArrayLike] = NOTHING,
        entries: Sequence[Sequence[str]] = (),
        bounds: Mapping[str, int] = NOTHING,
    ) -> Split:
        """Splits the model for these shapes of inputs, sizes of named dimensions, and pinned values.

        A size may be a `range`. `entries` divide the outputs among entry points, which can run alone.
        `bounds` limit sizes and loops that depend on data, by name or with "*" all of them.
        """
        refuse_oversized(self._graph, pins)
        refuse_unsupported(self._graph)
        resolved = resolve_inputs(self.inputs, shapes, dims, pins)
        try:
            split = self._split_to_fit(resolved.fix_all(self.inputs), bounds, entries)
        except InputError as error:
            notes = (
                f" (the inputs give {name!r} the sizes {sizes})" for name, sizes in resolved.disputed.items()
            )
            error.args = (f"{error}{''.join(notes)}",)
            raise
        require_known("bound", bounds.keys() - {EVERY_BOUND}, split.bounds)
        return split

    def split_as(self, input_spec: bytes) -> Split:
        try:
            spec = skeleton.decode_input_spec(input_spec)
            version, _ = skeleton.take_split_version(input_spec)
        except SkeletonError as error:
            raise InputError(f"the recording cannot be used: {error}; record the model again") from None
        try:
            if len(spec.inputs) != len(self.inputs) or not all(
                declared.dtype == fixed.dtype and declared.admits(fixed.shape)
                for declared, fixed in zip(self.inputs, spec.inputs, strict=True)
            ):
                raise InputError("its inputs differ in number, type or shape")
            return self._split(spec.inputs, Bounds(listed=spec.bounds), version=version)
        except InputError as error:
            raise InputError(f"the recording was made for another model: {error}") from None

    def _split_to_fit(
        self, inputs: tuple[FixedInput, ...], named: Mapping[str, int], entries: Sequence[Sequence[str]]
    ) -> Split:
        """Splits the model with the largest default bound with which it needs only modest memory."""
        for default in DEFAULT_BOUNDS[:-1]:
            bounds = Bounds(named, largest_default=default)
            try:
                with skeleton.limiting_memory(bounds.memory_limit):
                    return self._split(inputs, bounds, entries)
            except TooLarge:
                if not bounds.in_order():
                    raise
        return self._split(inputs, Bounds(named, largest_default=DEFAULT_BOUNDS[-1]), entries)

    def _split(
        self,
        inputs: tuple[FixedInput, ...],
        bounds: Bounds,
        entries: Sequence[Sequence[str]] = (),
        version: int = skeleton.NARROW_SPLIT,
    ) -> Split:
        try:
            return split_graph(self._graph, inputs, bounds, entries, version)
        except OverMemoryLimit as error:
            raise TooLarge(str(error)) from None
        except (SkeletonError, SizeVaries) as error:
            raise InputError(str(error)) from None
