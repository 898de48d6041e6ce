"""Checks that the bits of a row of attention, or of a quantised product, depend on no other row."""

import numpy as np
from msgspec.structs import replace

from gpuspec import shaders
from gpuspec.shaders import Instruction, Shader, View
from simgpu.engine import JobBuffer
from simgpu.engine.cpu import JobBatch
from support.random_shaders import cases
from support.random_shaders_memory import array_of


def result(engine, main_op, operands, shape):
    arrays = [np.ascontiguousarray(each) for each in (*operands, np.zeros(shape, np.float32))]
    *views, output = (
        View(number, each.dtype.name, 0, each.shape, tuple(step // each.itemsize for step in each.strides))
        for number, each in enumerate(arrays)
    )
    shader = Shader(0, 1, main_op, tuple(views), (), (Instruction("head", "float32"),), output)
    kernel = engine.prepare(shader, [JobBuffer(each.reshape(-1).view("u1").data) for each in arrays])
    assert isinstance(kernel, JobBatch)
    kernel()
    return arrays[-1]


def assert_attention_is_independent(engine, members, size, dtype):
    numbers, length = np.random.default_rng(size), 700
    ends = np.arange(260, 290)
    spans = np.concatenate(
        [
            *(np.stack([np.maximum(ends - window, 7), ends], 1) for window in (2, 128, 131, length)),
            np.sort(numbers.integers(300, 312, (20, 2))),
            np.sort(numbers.integers(0, length, (20, 2))),
        ]
    )
    queries = numbers.standard_normal((len(spans), 2 * members, size), np.float32)
    keys, values = numbers.standard_normal((2, 2, length, size)).astype(dtype)
    keys[0, 270, 0], values[1, 275, 0], values[1, 150, -1] = np.nan, np.inf, np.nan
    attention = shaders.Attention(size**-0.5)
    together = result(engine, attention, (queries, keys, values, spans), queries.shape)
    assert 0.1 < np.isfinite(together).all((1, 2)).mean() < 0.9
    for token, (first, end) in enumerate(spans):
        # Alone, it has a cache of just its own keys, and an unseen one so that none is empty.
        own = (queries[token, None], keys[:, first : end + 1], values[:, first : end + 1], [[0, end - first]])
        alone = result(engine, attention, own, (1, *queries.shape[1:]))
        np.testing.assert_array_equal(together[token], alone[0])


def assert_rounded_rows_are_independent(engine):
    numbers, formats = np.random.default_rng(0), set()
    for case in cases("block multiplication", 70, budget=300):
        product = replace(case.shader.main_op, rounds_inputs=True)
        x, *matrix = (array_of(view, case.buffers) for view in case.shader.operands)
        x, columns = numbers.standard_normal((19, x.shape[-1]), np.float32), case.shader.output.shape[-1]
        x[1, 0], x[4, -1] = np.nan, np.inf
        alone = np.concatenate([result(engine, product, (row[None], *matrix), (1, columns)) for row in x])
        for count in (*range(2, 9), len(x)):
            together = result(engine, product, (x[:count], *matrix), (count, columns))
            np.testing.assert_array_equal(together, alone[:count], repr(case))
        formats.add(product.format)
    assert len(formats) == 7
