"""The kernels whose addresses depend on data. Indices are clamped first: a bad one would halt the card."""

import torch
from torch import Tensor

from gpuspec.shaders import Gather, Indexing, Pick, Scatter, Sort
from simgpu.engine.cuda.values import CudaValue, cast, from_ordered, ordered, require, widened, wrapped


def look_up(
    main_op: Indexing, data: CudaValue, indices: CudaValue, *updates: CudaValue
) -> tuple[CudaValue, Tensor]:
    """The result, and whether an index was bad."""
    tensor = data.tensor
    axis = range(tensor.ndim)[main_op.axis]
    size, given = tensor.shape[axis], cast(indices, "int64").tensor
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
            raise ValueError("the head has other operands")
    return result, (clamped != given).any()


def sort(main_op: Sort, data: CudaValue, count: int) -> CudaValue:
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
        turns = torch.arange(indices.numel(), device=indices.device).reshape(indices.shape)
        last = indices.new_full(data.tensor.shape, -1).scatter_reduce_(axis, indices, turns, "amax")
        chosen = updates.tensor.flatten().index_select(0, last.clamp(min=0).flatten()).reshape(last.shape)
        return CudaValue(torch.where(last < 0, data.tensor, chosen), data.dtype)
    choosing = op in ("max", "min")
    base, others = (ordered(each) if choosing else each.tensor for each in (data, updates))
    if not data.is_float:
        base, others = base.long(), others.long()
    if data.dtype == "bool":
        op, choosing = "max" if op in ("max", "sum") else "min", True
    result = base.contiguous().scatter_reduce(axis, indices, others, "a" * choosing + op)
    return from_ordered(result, data.dtype) if choosing else wrapped(result, data.dtype)
