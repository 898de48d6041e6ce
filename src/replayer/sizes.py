"""Fills a recording's size table before each run, and reads the outputs' shapes from it afterwards.

Whatever the host asks for and whatever the GPU writes, no shape that this accepts is larger than its tensor's
place in memory.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence

from gpuspec import size_table
from gpuspec.shaders import Shape
from gpuspec.size_table import FailedCheck, TableLayout
from replayer.interpreter import Divergence

_MAX_SPREAD = 1 << 56  # The other axes of an empty tensor still make strides, so they are bounded too.


class BadShape(Exception):
    """An input's shape does not fit the recording."""


class CheckFailed(Exception):
    """The run has ended early, because a job found a size out of range. Its outputs are worthless."""

    def __init__(self, check: FailedCheck) -> None:
        super().__init__("a size is out of range")
        self.check = check


class Sizes:
    """The shapes of one recording's inputs and outputs. `view` maps the table's memory.

    `capacities` gives the most elements that each input, and then each output, has room for.
    """

    def __init__(
        self, layout: TableLayout, view: Callable[[], memoryview], capacities: Sequence[int]
    ) -> None:
        self._layout = layout
        self._view = view
        self._input_capacities = capacities[: len(layout.inputs)]
        self._output_capacities = capacities[len(layout.inputs) :]
        ranges = dict(enumerate(layout.input_ranges, size_table.FIRST_SIZE))
        self._limits = [
            [ranges[-axis] if axis < 0 else (axis, axis) for axis in axes] for axes in layout.inputs
        ]
        self._seed = int.from_bytes(os.urandom(size_table.CELL_SIZE), "little", signed=True)
        self._runs = 0
        self.input_shapes: list[Shape | None] = [
            None if min(axes, default=0) < 0 else axes for axes in layout.inputs
        ]
        self.shapes_vary = any(axis < 0 for axes in (*layout.inputs, *layout.outputs) for axis in axes)
        self._varying_inputs = [n for n, shape in enumerate(self.input_shapes) if shape is None]
        self.output_shapes: list[Shape] = []  # of the last run that has ended

    def set_input_shapes(self, shapes: Mapping[int, Shape]) -> None:
        """Sets the shapes of the inputs with these indices. If it refuses one, it sets none."""
        for number, shape in shapes.items():
            if shape == self.input_shapes[number]:
                continue
            limits = self._limits[number]
            inside = all(low <= size <= high for size, (low, high) in zip(shape, limits, strict=False))
            if len(shape) != len(limits) or not inside or math.prod(shape) > self._input_capacities[number]:
                allowed = "x".join(str(low) if low == high else f"{low}..{high}" for low, high in limits)
                raise BadShape(f"the shape of input {number} is outside its range, {allowed}")
        for number, shape in shapes.items():
            self.input_shapes[number] = shape

    def seed(self, seed: int | None, run: int) -> None:
        """Makes the next run draw the random numbers of run number `run`, after this seed if one is given."""
        self._runs = run
        if seed is not None:
            self._seed = seed

    def begin_run(self) -> None:
        values = {size_table.SEED: _wrapped(self._seed), size_table.RUN: _wrapped(self._runs)}
        for number in self._varying_inputs:
            if (shape := self.input_shapes[number]) is None:
                raise BadShape(f"input {number} has not been given")
            for axis, size in zip(self._layout.inputs[number], shape, strict=True):
                if axis < 0 and values.setdefault(-axis, size) != size:
                    raise BadShape(
                        f"input {number} differs from an earlier one in a dimension that they share"
                    )
        table = self._view()
        table[:] = bytes(len(table))
        cells = table.cast("q")
        for cell, value in values.items():
            cells[cell] = value
        self._runs += 1

    def end_run(self) -> None:
        """Reads the outputs' shapes, or raises `CheckFailed`."""
        cells = self._view().cast("q").tolist()
        if cells[size_table.FAILED_CHECK]:
            raise CheckFailed(FailedCheck(*cells[size_table.FAILED_CHECK : size_table.FAILED_HIGH + 1]))
        if self.output_shapes and not self.shapes_vary:
            return
        shapes = [
            tuple([cells[-axis] if axis < 0 else axis for axis in axes]) for axes in self._layout.outputs
        ]
        for shape, capacity in zip(shapes, self._output_capacities, strict=True):
            spread = math.prod(filter(None, shape))
            if min(shape, default=0) < 0 or math.prod(shape) > capacity or spread > _MAX_SPREAD:
                raise Divergence("the GPU gave an output a shape that does not fit its place")
        self.output_shapes = shapes


def _wrapped(number: int) -> int:
    """Returns the signed number of 64 bits that equals this one modulo 2 ** 64."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
