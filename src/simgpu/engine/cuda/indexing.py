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
    if isinstance(main_op, Scatter) and main_op.op == "set":
        result = CudaValue(tensor.clone(memory_format=torch.contiguous_format), data.dtype)
        return result, set_in_place(axis, result, indices, *updates)
    positions, bad_index = clamped(indices, tensor.shape[axis])
    match main_op, updates:
        case Gather(), []:
            shape = (*tensor.shape[:axis], *positions.shape, *tensor.shape[axis + 1 :])
            result = CudaValue(tensor.index_select(axis, positions.flatten()).reshape(shape), data.dtype)
        case Pick(), []:
            result = CudaValue(tensor.gather(axis, positions), data.dtype)
        case Scatter(op=op), [update] if update.dtype == data.dtype:
            result = _scatter(op, axis, data, positions, update)
        case _:
            raise ValueError("the main op has the wrong number or types of operands")
    return result, bad_index


def clamped(indices: CudaValue, size: int) -> tuple[Tensor, Tensor]:
    """Returns the indices within range, and a tensor that is true if any was not."""
    given = cast(indices, "int64").tensor
    require(size or not given.numel())
    given = torch.where(given < 0, given + size, given)
    positions = given.clamp(0, max(size - 1, 0))
    return positions, (positions != given).any()


def set_in_place(axis: int, data: CudaValue, indices: CudaValue, updates: CudaValue) -> Tensor:
    """Scatters updates into the data's own tensor. Returns a tensor that is true if an index was clamped.

    Of several updates for one element the last must stay, but a card writes them in any order. So each is
    first replaced by that last one. Updates of whole vectors, as in a cache, share that work.
    """
    tensor, shape = data.tensor, indices.tensor.shape
    require(updates.dtype == data.dtype and updates.tensor.shape == shape and len(shape) == tensor.ndim)
    axis = range(tensor.ndim)[axis]
    distinct = indices.tensor
    for other, step in enumerate(distinct.stride()):
        if other != axis and not step:
            distinct = distinct.narrow(other, 0, 1)
    positions, bad_index = clamped(CudaValue(distinct, indices.dtype), tensor.shape[axis])
    if positions.numel():
        numbers = torch.arange(shape[axis], device=tensor.device).reshape(-1, *[1] * (len(shape) - axis - 1))
        last = positions.new_zeros(
            (*positions.shape[:axis], tensor.shape[axis], *positions.shape[axis + 1 :])
        )
        last.scatter_reduce_(axis, positions, numbers.expand_as(positions), "amax")
        chosen = updates.tensor.gather(axis, last.gather(axis, positions).expand(shape))
        tensor.scatter_(axis, positions.expand(shape), chosen)
    return bad_index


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
