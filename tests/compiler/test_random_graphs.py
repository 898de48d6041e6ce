"""Random graphs exercise what single operators cannot: views of views, fusion and the arena's reuse."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from support.networks import assert_matches_oracle, graph_model


class RandomGraph:
    def __init__(self, rng):
        self.rng, self.nodes, self.weights = rng, [], {}
        self.opset = self.pick([11, 13, 19])
        self.feeds = {f"x{number}": self.real(rng.integers(1, 6, rng.integers(1, 5))) for number in range(2)}
        self.shapes = {name: array.shape for name, array in self.feeds.items()}
        self.add("Identity", [self.weight(self.real((2, 3, 4)))], (2, 3, 4))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def real(self, shape):
        return self.rng.uniform(-1, 1, shape).astype(np.float32)

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def add(self, op, inputs, shape, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        self.shapes[name] = tuple(map(int, shape))
        return name

    def grow(self):
        x = self.pick(list(self.shapes)[-self.pick([1, 1, 3, 99]) :])
        shape = self.shapes[x]
        steps = [self.unary, self.binary, self.binary, self.transpose, self.reshape, self.slice, self.mean]
        steps += [self.gather, self.matmul, self.softmax]
        steps += [self.concat] * (math.prod(shape) < 500) + [self.conv, self.pool] * (len(shape) > 2)
        self.pick(steps)(x, list(shape), int(self.rng.integers(len(shape))))

    def unary(self, x, shape, axis):
        self.add(self.pick(["Relu", "Tanh", "Erf", "Identity"]), [x], shape)

    def binary(self, x, shape, axis):
        def fits(other):
            return all(1 in (a, b) or a == b for a, b in zip(other[::-1], shape[::-1], strict=False))

        other = self.pick(
            [name for name, each in self.shapes.items() if fits(each) and math.prod(each) < 500]
        )
        if math.prod(joint := np.broadcast_shapes(shape, self.shapes[other])) < 5000:
            self.add(self.pick(["Add", "Sub", "Mul"]), self.pick([[x, other], [other, x]]), joint)

    def transpose(self, x, shape, axis):
        order = self.rng.permutation(len(shape)).tolist()
        self.add("Transpose", [x], [shape[each] for each in order], perm=order)

    def reshape(self, x, shape, axis):
        left, sizes = math.prod(shape), []
        for _ in range(self.rng.integers(4)):
            sizes.append(self.pick([size for size in range(1, left + 1) if left % size == 0]))
            left //= sizes[-1]
        self.add("Reshape", [x, self.weight([*sizes, -1])], [*sizes, left])

    def slice(self, x, shape, axis):
        start, step = int(self.rng.integers(shape[axis])), self.pick([1, 2, -1, -2])
        end = 9999 * step
        shape[axis] = len(range(shape[axis])[start:end:step])
        self.add("Slice", [x, *(self.weight([each]) for each in (start, end, axis, step))], shape)

    def concat(self, x, shape, axis):
        other = self.pick([name for name, each in self.shapes.items() if list(each) == shape])
        shape[axis] *= 2
        self.add("Concat", [x, other], shape, axis=axis)

    def gather(self, x, shape, axis):
        indices = self.weight(self.rng.integers(-shape[axis], shape[axis], 3))
        self.add("Gather", [x, indices], [*shape[:axis], 3, *shape[axis + 1 :]], axis=axis)

    def mean(self, x, shape, axis):
        shape[axis] = 1
        if self.opset < 18:
            self.add("ReduceMean", [x], shape, axes=[axis])
        else:
            self.add("ReduceMean", [x, self.weight([axis])], shape)

    def softmax(self, x, shape, axis):
        self.add("Softmax", [x], shape, axis=axis)

    def matmul(self, x, shape, axis):
        self.add("MatMul", [x, self.weight(self.real((shape[-1], 3)))], [*shape[:-1], 3])

    def window(self, shape):
        sizes = [int(self.rng.integers(1, min(length, 3) + 1)) for length in shape[2:]]
        strides = [self.pick([1, 2]) for _ in sizes]
        pads = [int(self.rng.integers(size)) for size in sizes * 2]
        axes = zip(shape[2:], sizes, strides, pads, pads[len(sizes) :], strict=False)
        positions = [(length + a + b - size) // stride + 1 for length, size, stride, a, b in axes]
        return positions, {"kernel_shape": sizes, "strides": strides, "pads": pads}

    def pool(self, x, shape, axis):
        positions, window = self.window(shape)
        self.add(self.pick(["MaxPool", "AveragePool"]), [x], shape[:2] + positions, **window)

    def conv(self, x, shape, axis):
        positions, window = self.window(shape)
        groups = self.pick([1, min(shape[1], 8) if shape[1] <= 8 else 1])
        channels = 2 * groups
        weights = [self.real((channels, shape[1] // groups, *window["kernel_shape"])), self.real(channels)]
        shape = [shape[0], channels, *positions]
        y = self.add(
            "Conv", [x, *map(self.weight, weights[: self.pick([1, 2])])], shape, group=groups, **window
        )
        if self.pick([False, True]):
            statistics = [self.weight(self.real(channels) + offset) for offset in (0, 0, 0, 2)]
            self.add("BatchNormalization", [y, *statistics], shape)


@settings(derandomize=True, deadline=None, database=None, max_examples=250)
@given(seed=st.integers(0, 2**32), size=st.integers(1, 30))
def test_random_graph_matches_onnxruntime(seed, size):
    graph = RandomGraph(np.random.default_rng(seed))
    for _ in range(size):
        graph.grow()
    read = {name for node in graph.nodes for name in node.input}
    outputs = [
        node.output[0] for node in graph.nodes if node.output[0] not in read or graph.rng.random() < 0.1
    ]
    model = graph_model(graph.nodes, graph.feeds, outputs, graph.weights, graph.opset)
    assert_matches_oracle(model, graph.feeds, tolerance=1e-3)
