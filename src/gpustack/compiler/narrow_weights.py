"""Finds the weight of 16 bits behind a float32 tensor that is only that weight, cast.

Products, convolutions and look-ups widen their operands themselves. If they read the narrow weight, nothing
needs the cast's result, which then takes neither a job nor memory.
"""

from gpuspec.shaders import NARROW_FLOATS
from gpustack.compiler.ir import Buffer, Kernel, Tensor, Value, copy
from gpustack.compiler.views import broadcast_strides

_MAX_COPIES = 8  # between a cast and its reader


def unwidened(value: Value, copies: int = _MAX_COPIES) -> Value:
    """Returns the same numbers as a view of floats of 16 bits, if they are a weight's, or else `value`."""
    if not (isinstance(value, Tensor) and value.dtype == "float32" and len(value.buffer.kernels) == 1):
        return value
    kernel = value.buffer.kernels[0]
    source = _narrow_source(kernel, copies)
    if source is None or kernel.when or kernel.offset or kernel.varies or value.varies or not value.count:
        return value
    return _view_of_source(value, kernel, source) or Tensor(
        _narrow_twin(value.buffer, source), source.dtype, value.shape, value.strides, value.offset
    )


def _narrow_source(kernel: Kernel, copies: int) -> Tensor | None:
    """Returns the narrow weight that a kernel only widens or copies, with the shape of what it writes."""
    term = kernel.term
    load = term.args[0] if term.op == "cast" else term
    if load.op != "load" or term.dtype != "float32" or not copies:
        return None
    source = unwidened(load.loads[0], copies - 1)
    if not (isinstance(source, Tensor) and source.dtype in NARROW_FLOATS):
        return None
    if source.buffer.kernels and not source.known:  # The job that computes it can widen it at no cost.
        return None
    return Tensor(
        source.buffer, source.dtype, term.shape, broadcast_strides(source, term.shape), source.offset
    )


def _view_of_source(view: Tensor, kernel: Kernel, source: Tensor) -> Tensor | None:
    """Turns a view of what `kernel` writes into one of its `source`, or returns None if no strides can.

    The kernel's axes are merged into runs that are evenly spaced on both sides. Each of the view's axes must
    then move along one run, and stay inside it.
    """
    runs: list[tuple[int, int, int]] = []  # the size, and the step in the result and in the source
    axes = zip(kernel.strides, source.shape, source.strides, strict=True)
    for written, size, read in sorted((axis for axis in axes if axis[1] > 1), reverse=True):
        if runs and runs[-1][1:] == (size * written, size * read):
            runs[-1] = (runs[-1][0] * size, written, read)
        else:
            runs.append((size, written, read))
    offset, left = source.offset, view.offset
    strides = [0] * view.rank
    placed = {axis for axis in range(view.rank) if view.shape[axis] == 1 or not view.strides[axis]}
    for size, written, read in runs:
        if written < 1:
            return None
        first, left = divmod(left, written)
        offset += first * read
        reaches = []
        for axis, stride in enumerate(view.strides):
            if axis not in placed and stride % written == 0:
                placed.add(axis)
                strides[axis] = stride // written * read
                reaches.append(stride // written * (view.shape[axis] - 1))
        lowest = first + sum(reach for reach in reaches if reach < 0)
        if lowest < 0 or lowest + sum(map(abs, reaches)) >= size:
            return None
    if left or len(placed) < view.rank:
        return None
    return Tensor(source.buffer, source.dtype, view.shape, tuple(strides), offset)


def _narrow_twin(wide: Buffer, source: Tensor) -> Buffer:
    """Returns a buffer that holds `source` in the layout of `wide`, for all readers to share."""
    if "narrow" not in wide.rearranged:
        wide.rearranged["narrow"] = twin = copy(source, wide.kernels[0].strides)
        twin.buffer.role = "Layout"
    return wide.rearranged["narrow"].buffer
