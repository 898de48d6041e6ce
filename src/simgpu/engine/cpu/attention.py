"""Plans attention for `kernels/attention.c`."""

from collections.abc import Sequence
from ctypes import c_float, c_void_p

from gpuspec.shaders import Attention, Shape
from gpuspec.sizes import varies
from simgpu.engine.cpu.abi import CKind, CStructure, MainOpPlan, int64_fields
from simgpu.engine.cpu.address_spans import AddressSpan, require

_MAX_HEAD_SIZE = 1 << 12  # Scratch grows with these two.
_MAX_HEADS = 1 << 10


class CHeads(CStructure):
    """Queries, keys or values: a dense vector of `size` for each head and token."""

    _fields_ = (("data", c_void_p), *int64_fields("heads size head_step token_step"))


class CAttention(CStructure):
    """Attention of each token to its span of the keys."""

    _fields_ = (
        *((name, CHeads) for name in ("queries", "keys", "values")),
        ("spans", c_void_p),
        *int64_fields("token_step end_step length halves"),
        ("scale", c_float),
    )


def describe(main_op: Attention, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    require([len(operand.shape) for operand in operands] == [3, 3, 3, 2])
    queries, keys, values, spans = operands
    (tokens, heads, size), (groups, length, width) = queries.shape, values.shape
    require(not varies(heads, size, groups, width))
    require(heads % groups == 0 and heads <= _MAX_HEADS and max(size, width) <= _MAX_HEAD_SIZE)
    require((keys.shape, spans.shape, shape) == ((groups, length, size), (tokens, 2), (tokens, heads, width)))
    require((queries.dtype, spans.dtype) == ("float32", "int64"))
    require(keys.dtype == values.dtype and keys.dtype in ("float16", "float32"))
    require(all(operand.is_dense_along(2) for operand in operands[:3]))
    fields = CAttention(
        CHeads(queries.address, heads, size, queries.strides[1], queries.strides[0]),
        CHeads(keys.address, groups, size, *keys.strides[:2]),
        CHeads(values.address, groups, width, *values.strides[:2]),
        spans.address,
        *spans.strides,
        length,
        keys.dtype == "float16",
        main_op.scale,
    )
    return MainOpPlan(CKind.ATTENTION, fields, 2)
