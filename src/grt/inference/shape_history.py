"""Chooses ranges for a model's inputs from the shapes that they have had, for a session that is given none.

The ranges are generous, since each new one costs a recording, and one that is too wide costs only address
space. The recorder learns their ends, which are powers of two.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from gpuspec.shaders import Shape
from grt.model import ValueInfo
from grt.model.load.input_shapes import SizeRange

# How far beyond the largest size so far a range reaches. The later ones are for models that need less memory.
MARGINS = (4, 2, 1)

_LEAST_BATCH_END = 4  # times the margin, on an input's first axis
_LEAST_END = 64  # and on any other


class ShapeHistory:
    """The least and the greatest size of each axis so far, and which axes have always been equal."""

    def __init__(self, inputs: Sequence[ValueInfo]) -> None:
        self._declared = {info.name: info.shape for info in inputs}
        self._ranks: dict[str, int] = {}
        # These have an item for each axis of each input, in the order of `_ranks`.
        self._least: list[int] = []
        self._most: list[int] = []
        self._groups: list[int] = []  # Axes in one group have one name, and have always been equal.

    @property
    def varies(self) -> bool:
        return self._least != self._most

    def add(self, shapes: Mapping[str, Shape]) -> None:
        ranks = {name: len(shape) for name, shape in shapes.items()}
        if ranks != self._ranks:  # No range covers two ranks.
            self._ranks = ranks
            self._least = self._most = [size for shape in shapes.values() for size in shape]
            self._groups = _numbered(self._dimension(*axis) for axis in self._axes())
        sizes = [size for name in self._ranks for size in shapes[name]]
        self._least = list(map(min, self._least, sizes))
        self._most = list(map(max, self._most, sizes))
        self._groups = _numbered(zip(self._groups, sizes, strict=True))

    def ranges(self, margin: int) -> dict[str, tuple[int | SizeRange, ...]]:
        """Returns shapes that cover all those so far. An axis that has never changed stays fixed."""
        shapes: dict[str, tuple[int | SizeRange, ...]] = dict.fromkeys(self._ranks, ())
        for (name, axis), least, most, group in zip(
            self._axes(), self._least, self._most, self._groups, strict=True
        ):
            end = margin * max(most, _LEAST_END if axis else _LEAST_BATCH_END) if margin > 1 else most
            size = least if least == most else SizeRange(min(least, 1), 1 << (end - 1).bit_length(), group)
            shapes[name] += (size,)
        return shapes

    def _axes(self) -> list[tuple[str, int]]:
        return [(name, axis) for name, rank in self._ranks.items() for axis in range(rank)]

    def _dimension(self, name: str, axis: int) -> Hashable:
        """Returns the name that the model gives an axis, or else something that no other axis has."""
        declared = self._declared[name]
        return declared[axis] if declared and isinstance(declared[axis], str) else (name, axis)


def _numbered(items: Iterable[Hashable]) -> list[int]:
    """Gives equal items one number."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]
