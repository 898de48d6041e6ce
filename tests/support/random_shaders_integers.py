"""Random products of matrices of bytes."""

import numpy as np

from gpuspec import shaders
from gpuspec.weight_blocks import packed_bytes_shape
from support.random_shaders_main_ops import RandomMainOp, sizes


def integer_product(draft, budget):
    stack = tuple(draft.choice(((), (), (2,), (3, 2))))
    rows, columns, depth = sizes(draft, 3, budget * 30)
    packed, extreme = draft.chance(0.5), draft.chance(0.3)

    def stacked(*shape):
        return (*(draft.choice((size, size, 1)) for size in stack[draft.randint(0, len(stack)) :]), *shape)

    def drawn(dtype, shape, layout=None):
        values = draft.numbers.integers(0, 256, shape, np.uint8)
        if extreme:  # A product of bytes that saturates fails on these.
            values = draft.numbers.choice(np.uint8(draft.sample([0, 127, 128, 255], 2)), shape)
        elif dtype == "int8" and draft.chance(0.5):  # On these it is just exact, or just not.
            values = draft.numbers.choice(np.int8([-64, 64, -65, 65]), shape, p=(0.49, 0.49, 0.01, 0.01))
        return draft.holding(np.asarray(values).view(dtype), layout or draft.layout("dense", written=True))

    a_type, b_type = (draft.choice(("int8", "uint8")) for _ in range(2))
    operands = (
        drawn(a_type, (*stack, rows, depth)),
        drawn(b_type, packed_bytes_shape(depth, columns), "dense")
        if packed
        else drawn(b_type, stacked(depth, columns)),
        drawn(a_type, draft.choice(((), stacked(rows, 1)))),
        drawn(b_type, draft.choice(((), (columns,), stacked(1, columns)))),
    )
    shape = (*stack, rows, columns)
    return RandomMainOp(shaders.IntegerProduct(packed), operands, "int32", shape, column=len(shape) - 1)
