"""The cuda engine's main ops that work with indices: gather, pick, scatter and sort.

An index that is out of range would halt the card. So indices are clamped first, and the job then sets its
flag, as on the numpy engine. A negative index counts from the end.
"""

import torch
from torch import Tensor

from gpuspec.shaders import Gather, Pick, Scatter, Sort
from simgpu.engine.cuda.values import CudaValue, cast, from_ordered, ordered, require, widened, wrapped


def run_indexing_op(
    main_op: Gather | Pick | Scatter, data: CudaValue, indices: CudaValue, *updates: CudaValue
) -> tuple[CudaValue, Tensor]:
    """Returns the result of a gather, pick or scatter, and a tensor that is true if an index was clamped."""
    tensor = data.tensor
    axis = range(tensor.ndim)[main_op.axis]
    size = tensor.shape[axis]
    given = cast(indices, "int64").tensor
    require(size or not given.numel())
    given = torch.where(given < 0, given + size, given)
    clamped = given.clamp(0, max(size - 1, 0))
    match main_op, updates:
        case Gather(), []:
            shape = (*tensor.shape[:axis], *clamped.shape, *tensor.shape[axis + 1 :])
            result = CudaValue(tensor.index_select(axis, clamped.flatten()).reshape(shape), data.dtype)
        case Pick(), []:
            result = CudaValue(tensor.gather(axis, clamped), data.dtype)
        case Scatter(op=op), [update] if update.dtype == data.dtype:
            result = _scatter(op, axis, data, clamped, update)
        case _:
            raise ValueError("the main op has the wrong number or types of operands")
    return result, (clamped != given).any()


def sort(main_op: Sort, data: CudaValue, count: int) -> CudaValue:
    """Returns the positions of the first `count` elements in sorted order. Ties keep their order."""
    keys = ordered(widened(data))
    if data.is_float:  # a card may sort by the bits, in which zeros and NaNs have signs
        keys = keys.masked_fill(keys.isnan(), torch.nan) + 0.0
    order = keys.argsort(dim=main_op.axis, descending=main_op.descending, stable=True)
    return CudaValue(order.narrow(main_op.axis, 0, count), "int64")


def _scatter(op: str, axis: int, data: CudaValue, indices: Tensor, updates: CudaValue) -> CudaValue:
    require(updates.tensor.shape == indices.shape)
    if not indices.numel():
        return data
    if op == "set":  # of several that replace one element, the last must stay
        update_numbers = torch.arange(indices.numel(), device=indices.device).reshape(indices.shape)
        last = indices.new_full(data.tensor.shape, -1).scatter_reduce_(axis, indices, update_numbers, "amax")
        chosen = updates.tensor.flatten().index_select(0, last.clamp(min=0).flatten()).reshape(last.shape)
        return CudaValue(torch.where(last < 0, data.tensor, chosen), data.dtype)
    compares = op in ("max", "min")
    base = ordered(data) if compares else data.tensor
    others = ordered(updates) if compares else updates.tensor
    if not data.is_float:
        base, others = base.long(), others.long()
    if data.dtype == "bool":  # a sum of booleans is their maximum, and a product their minimum
        op = "max" if op in ("max", "sum") else "min"
        compares = True
    result = base.contiguous().scatter_reduce(axis, indices, others, f"a{op}" if compares else op)
    return from_ordered(result, data.dtype) if compares else wrapped(result, data.dtype)
