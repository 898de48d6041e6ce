"""Chooses ranges for a model's inputs from the shapes that they have had, for a session that is given none.

The ranges are generous, since each new one costs a recording, and one that is too wide costs only address
space. The recorder learns their ends, which are powers of two.
"""

from collections.abc import Mapping, Sequence

from gpuspec.shaders import Shape
from grt.model import ValueInfo
from grt.model.load.input_shapes import SizeRange

# How far beyond the largest size so far a range reaches. The later ones are for models that need less memory.
MARGINS = (4, 2, 1)

_LEAST_BATCH_END = 4  # times the margin, on an input's first axis
_LEAST_END = 64  # and on any other

_Axis = tuple[str, int]


class ShapeHistory:
    """The least and the greatest size of each axis so far, and which axes have always been equal."""

    def __init__(self, inputs: Sequence[ValueInfo]) -> None:
        self._declared = {info.name: info.shape for info in inputs}
        self._extremes: dict[_Axis, tuple[int, int]] = {}
        self._groups: dict[_Axis, int] = {}  # Axes in one group have one name, and have always been equal.
        self._ranks: dict[str, int] = {}

    @property
    def varies(self) -> bool:
        return any(least < most for least, most in self._extremes.values())

    def add(self, shapes: Mapping[str, Shape]) -> None:
        ranks = {name: len(shape) for name, shape in shapes.items()}
        if ranks != self._ranks:  # No range covers two ranks.
            self._ranks, self._extremes, self._groups = ranks, {}, {}
        numbers: dict[object, int] = {}
        for name, shape in shapes.items():
            declared = self._declared[name] or (None,) * len(shape)
            for number, (size, dimension) in enumerate(zip(shape, declared, strict=True)):
                axis = name, number
                least, most = self._extremes.get(axis, (size, size))
                self._extremes[axis] = min(least, size), max(most, size)
                group = self._groups.get(axis, dimension if isinstance(dimension, str) else axis)
                self._groups[axis] = numbers.setdefault((group, size), len(numbers))

    def ranges(self, margin: int) -> dict[str, tuple[int | SizeRange, ...]]:
        """Returns shapes that cover all those so far. An axis that has never changed stays fixed."""

        def size(axis: _Axis) -> int | SizeRange:
            least, most = self._extremes[axis]
            if least == most:
                return least
            end = margin * max(most, _LEAST_END if axis[1] else _LEAST_BATCH_END) if margin > 1 else most
            return SizeRange(min(least, 1), 1 << (end - 1).bit_length(), self._groups[axis])

        return {
            name: tuple(size((name, number)) for number in range(rank)) for name, rank in self._ranks.items()
        }
