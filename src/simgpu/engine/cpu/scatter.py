"""Plans a scatter that sets elements, or adds to floats, for `kernels/scatter.c`."""

import math
from collections.abc import Sequence
from ctypes import c_void_p

from gpuspec.shaders import ITEM_SIZES, Scatter
from simgpu.engine.cpu.abi import ByAxis, CStructure, int64_fields
from simgpu.engine.cpu.address_spans import AddressSpan, require, require_at_most


class CScatter(CStructure):
    """A scatter into a dense tensor."""

    _fields_ = (
        *((name, c_void_p) for name in ("data", "indices", "flag", "updates", "result")),
        *int64_fields("adds item_size bytes axes axis length"),
        *((name, ByAxis) for name in ("sizes", "index_steps", "update_steps", "result_steps")),
    )


def describe(main_op: Scatter, operands: Sequence[AddressSpan], output: AddressSpan) -> CScatter:
    require(len(operands) == 4)
    data, indices, flag, updates = operands
    rank = len(data.shape)
    require(data.dtype == updates.dtype == output.dtype and indices.dtype == "int64")
    require(main_op.op == "set" or (main_op.op == "sum" and data.dtype == "float32"))
    require((flag.dtype, flag.shape) == ("uint32", ()) and 0 <= main_op.axis < rank == len(indices.shape))
    require(data.shape == output.shape and indices.shape == updates.shape)
    require(all(span.is_contiguous for span in (data, output)))
    for axis in set(range(rank)) - {main_op.axis}:
        require_at_most(indices.shape[axis], data.shape[axis])
    return CScatter(
        *(span.address for span in (*operands, output)),
        adds=main_op.op == "sum",
        item_size=ITEM_SIZES[data.dtype],
        bytes=ITEM_SIZES[data.dtype] * math.prod(data.shape),
        axes=rank,
        axis=main_op.axis,
        length=data.shape[main_op.axis],
        sizes=indices.shape,
        index_steps=indices.strides,
        update_steps=updates.strides,
        result_steps=output.strides,
    )
