"""Lets a file of sealed weights stand for the model that it was made from.

Such a model has one split: the one that was sealed. It serves any request that fits it, and others are
refused, since a new skeleton would need the plain weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from numpy.typing import ArrayLike

from gpuspec.shaders import Shape
from gpuspec.sizes import SizeVaries, lower, upper, varies
from gpustack import skeleton
from gpustack.compiler import lower_skeleton
from gpustack.skeleton import SkeletonError
from grt.errors import InputError
from grt.files import StrPath
from grt.model.flatten.bounds import EVERY_BOUND, check_bounds
from grt.model.inputs import explain_misfit, unmatched_pins
from grt.model.load.graph import ModelSource
from grt.model.load.input_shapes import (
    Dims,
    ResolvedInputs,
    Shapes,
    SizeRange,
    read_pin,
    resolve_inputs,
    with_dims,
)
from grt.model.load.io import ValueInfo
from grt.model.model import NOTHING, Model, SplittableModel
from grt.model.sealed_weights_file import SealedWeightsFile
from grt.model.split import SealedChunks, Split
from grt.recordings.model_source import has_sealed_weights
from grt.tensors.arrays import Array, require_known, shape_text

_SEAL_AGAIN = "seal the weights again from the ONNX model"


def open_model(source: ModelSource) -> SplittableModel:
    """Reads an ONNX model, or a file of sealed weights."""
    return SealedWeightsModel(source) if has_sealed_weights(source) else Model.load(source)


class SealedWeightsModel(SplittableModel):
    """A model whose weights only one device's TEE can open. Leave its file in place while it is in use."""

    def __init__(self, path: StrPath) -> None:
        file = SealedWeightsFile(path)
        try:
            self._split = _SealedSplit(file)
        except (SkeletonError, SizeVaries) as error:
            raise InputError(f"{path} cannot be used: {error}; {_SEAL_AGAIN}") from None
        self.inputs = file.description.inputs
        self.outputs = file.description.outputs
        self.metadata = file.description.metadata
        self.pins = self._split.pins

    def sealed_inputs(self) -> list[ValueInfo]:
        """Describes the inputs that are not pinned, with the sizes that were fixed in sealing."""
        return _with_declared_names(self._split.inputs, self.inputs)

    def sealed_outputs(self) -> list[ValueInfo]:
        return _with_declared_names(self._split.outputs, self.outputs)

    def split(
        self,
        shapes: Shapes = NOTHING,
        dims: Dims = NOTHING,
        pins: Mapping[str, ArrayLike] = NOTHING,
        *,
        bounds: Mapping[str, int] = NOTHING,
    ) -> Split:
        resolved = resolve_inputs(self.inputs, shapes, dims, pins)
        if unmatched := unmatched_pins(self._split, resolved.values):
            raise InputError(
                f"the weights were not sealed with {unmatched[0]!r} pinned to that value; {_SEAL_AGAIN}"
            )
        self._require_shapes(resolved)
        self._require_bounds(bounds)
        return self._split

    def split_as(self, input_spec: bytes) -> Split:
        if input_spec != self._split.input_spec:
            raise InputError(
                "the recording was made for another model, or for other shapes, pins or bounds than the "
                "sealed weights; record their file"
            )
        return self._split

    def _require_shapes(self, resolved: ResolvedInputs) -> None:
        declared = {info.name: info for info in self.inputs}
        for info in self._split.inputs:
            sealed = cast(Shape, info.shape)
            wanted = resolved.shapes.get(info.name, with_dims(declared[info.name], sealed, resolved.sizes))
            if len(wanted) != len(sealed) or not all(map(_size_fits, wanted, sealed)):
                raise InputError(
                    f"input {info.name!r} cannot have shape {shape_text(wanted)}, since the weights were "
                    f"sealed for {shape_text(sealed)}; {_SEAL_AGAIN}, for a range of shapes"
                )
        fixed = {
            name: cast(Shape, shape)
            for name, shape in resolved.shapes.items()
            if not any(isinstance(size, SizeRange) for size in shape)
        }
        if misfit := explain_misfit(self._split.inputs, fixed):
            raise InputError(misfit)

    def _require_bounds(self, wanted: Mapping[str, int]) -> None:
        check_bounds(wanted)
        bounds = self._split.bounds
        require_known("bound", wanted.keys() - {EVERY_BOUND}, bounds)
        for name, bound in bounds.items():
            if wanted.get(name, wanted.get(EVERY_BOUND, 0)) > bound:
                raise InputError(
                    f"the weights were sealed with {bound:,} for the bound {name!r}; {_SEAL_AGAIN}"
                )


class _SealedSplit(Split):
    """The split in a file. Its types, shapes and pins come from the skeleton, as the recorder's do."""

    def __init__(self, file: SealedWeightsFile) -> None:
        described = file.description
        plan = skeleton.decode(file.skeleton)
        spec = skeleton.decode_input_spec(plan.input_spec)
        if (len(described.inputs), len(described.outputs)) != (len(spec.inputs), len(plan.outputs)) or any(
            not info.admits(fixed.shape) for info, fixed in zip(described.inputs, spec.inputs, strict=True)
        ):
            raise SkeletonError("its inputs and outputs are not those of its skeleton")
        inputs = list(zip(described.inputs, spec.inputs, strict=True))
        tensors = lower_skeleton(plan)
        self.skeleton = file.skeleton
        self.input_spec = plan.input_spec
        self.inputs = tuple(
            ValueInfo(info.name, fixed.dtype, fixed.shape) for info, fixed in inputs if fixed.pinned is None
        )
        self.outputs = tuple(
            ValueInfo(info.name, tensors[number].dtype, tensors[number].shape)
            for info, number in zip(described.outputs, plan.outputs, strict=True)
        )
        self.pins = {info.name: pin for info, fixed in inputs if (pin := read_pin(fixed)) is not None}
        self.bounds = described.bounds
        self.check_origins = described.checks
        self.weight_bytes = file.weight_bytes
        self.sealed = SealedChunks(file.seal_id, file.chunks)

    def weights(self) -> Iterator[Array]:
        raise InputError("only the TEE can read sealed weights; give the ONNX model")


def _size_fits(wanted: int | SizeRange, sealed: int) -> bool:
    low, high = (wanted.low, wanted.high) if isinstance(wanted, SizeRange) else (lower(wanted), upper(wanted))
    return lower(sealed) <= low and high <= upper(sealed)


def _with_declared_names(tensors: Sequence[ValueInfo], declared: Sequence[ValueInfo]) -> list[ValueInfo]:
    """Replaces each size that varies with the name that the model gives it, or with None."""
    shapes = {info.name: info.shape or () for info in declared}
    described = []
    for info in tensors:
        names = {axis: name for axis, name in enumerate(shapes[info.name]) if isinstance(name, str)}
        sizes = enumerate(cast(Shape, info.shape))
        shape = tuple(names.get(axis) if varies(size) else size for axis, size in sizes)
        described.append(info._replace(shape=shape))
    return described
