"""RNN, GRU and LSTM, unrolled.

The inputs of all steps are multiplied at once, before the loop. The two directions of a layer advance in the
same jobs, the backward one over a reversed view of time. With `sequence_lens`, a step past an item's end
leaves that item's state as it was, which also makes the backward direction start at the right place.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuspec.shaders import Gather, Shape
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import (
    BAD_INDEX,
    Kernel,
    Tensor,
    Value,
    accumulator,
    assemble,
    cast,
    compare,
    constant,
    dense_strides,
    index,
    main_op,
    stored,
    where,
    widened,
)
from gpustack.compiler.operators.matmul import product, swapped
from gpustack.compiler.operators.recurrent_activations import GateActivation, read_activations
from gpustack.compiler.table import operator
from gpustack.compiler.views import concatenate, flip, reshape, select, transpose
from gpustack.skeleton import SkeletonError

MAX_STEPS = 16_384


class _Weights(NamedTuple):
    """What a step needs. Like its inputs and states, these have the shape [directions, rows, columns]."""

    recurrence: Tensor
    extra: Tensor | None  # an LSTM's peepholes, or the bias of a GRU's recurrence
    activations: tuple[GateActivation, ...]

    def gates(self, x: Value, first: int, count: int = 1) -> Tensor:
        hidden = self.recurrence.shape[1]
        return select(x, 2, range(first * hidden, (first + count) * hidden))


_Cell = Callable[[_Weights, Tensor, Sequence[Tensor]], Sequence[Value]]


class _Layer:
    def __init__(self, call: Call, gates: int, activations: Sequence[str], states: int) -> None:
        self._call = call
        self._batch_first = call.flag("layout", since=14)
        x, recurrence = call.input(0, FLOATS), call.input(2)
        if x.rank != 3 or recurrence.rank != 3:
            raise SkeletonError(
                f"X and R must have 3 axes, not shapes {list(x.shape)}, {list(recurrence.shape)}"
            )
        self._x = self._in_layout(x)
        self._steps, batch, features = self._x.shape
        if not 1 <= self._steps <= MAX_STEPS:
            raise SkeletonError(
                f"a sequence must have from 1 to {MAX_STEPS:,} steps, not {self._steps:,}; "
                "feed a long one in pieces, passing the state on"
            )
        direction = call.choice("direction", "forward", "reverse", "bidirectional")
        self._backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        self.directions, self.hidden = len(self._backward), call.integer("hidden_size", recurrence.shape[2])
        self._activations = read_activations(call, activations, self.directions)

        width = gates * self.hidden
        self._projection = swapped(self._checked("W", call.input(1), (self.directions, width, features)))
        recurrence = self._checked("R", recurrence, (self.directions, width, self.hidden))
        self._recurrence = swapped(widened(recurrence))
        bias = self.rows("B", 3, 2 * width)
        self.biases = [select(bias, 2, range(at, at + width)) for at in (0, width)] if bias else []
        self._initial = [
            self._state(5 + each, (self.directions, batch, self.hidden)) for each in range(states)
        ]
        self._lengths = self._read_lengths(batch)

    def rows(self, name: str, position: int, width: int) -> Tensor | None:
        """An optional input with a row for each direction."""
        given = self._call.optional(position)
        if given is None:
            return None
        return reshape(
            widened(self._checked(name, given, (self.directions, width))), (self.directions, 1, width)
        )

    def unroll(self, cell: _Cell, bias: Value | None, extra: Tensor | None = None) -> list[Value]:
        """The operator's outputs."""
        together = len(set(self._activations)) == 1
        groups = [range(self.directions)] if together else [range(1), range(1, 2)]
        runs = [self._run(cell, group, stored(bias) if bias else None, extra) for group in groups]
        sequences = [sequence for each, _ in runs for sequence in each]
        y = sequences[0] if len(sequences) == 1 else concatenate(sequences, 1)
        finals = [
            parts[0] if together else concatenate(parts, 0)
            for parts in zip(*(r for _, r in runs), strict=True)
        ]
        if self._lengths:  # an empty sequence has no last state
            finals = [where(compare("less", 0, self._lengths), each, 0) for each in finals]
        outputs = [transpose(y, (2, 0, 1, 3)) if self._batch_first else y, *map(self._in_layout, finals)]
        return [cast(each, self._x.dtype) for each in outputs]

    def _run(
        self, cell: _Cell, group: range, bias: Tensor | None, extra: Tensor | None
    ) -> tuple[list[Value], list[Tensor]]:
        """For some of the directions: each one's [steps, 1, batch, hidden], and their last states."""
        weights = _Weights(
            select(self._recurrence, 0, group), extra and select(extra, 0, group), self._activations[group[0]]
        )
        projected = concatenate([self._projected(direction, bias) for direction in group], 1)
        active = self._lengths and concatenate(
            [self._active(direction, self._lengths) for direction in group], 1
        )
        states = [select(each, 0, group) for each in self._initial]
        shape, kernels = states[0].shape, []
        for step in range(self._steps):
            advanced = cell(weights, _item(projected, step), states)
            if active:
                advanced = [where(_item(active, step), *pair) for pair in zip(advanced, states, strict=True)]
            states = _stored_together(advanced)
            output = where(_item(active, step), states[0], 0) if active else states[0]
            kernels.append(Kernel(output, dense_strides(shape), step * output.count))
        history = assemble(states[0].dtype, (self._steps, *shape), kernels)
        own = (select(history, 1, range(lane, lane + 1)) for lane in range(len(group)))
        return list(map(self._in_order, own, group)), states

    def _projected(self, direction: int, bias: Tensor | None) -> Value:
        x = self._in_order(self._x, direction)
        y = product(reshape(x, (self._steps, 1, *x.shape[1:])), _item(self._projection, direction))
        return y + _item(bias, direction) if bias else y

    def _active(self, direction: int, lengths: Tensor) -> Value:
        step = index((self._steps, 1, 1, 1), 0)
        return compare("less", self._steps - 1 - step if self._backward[direction] else step, lengths)

    def _in_order(self, sequence: Tensor, direction: int) -> Tensor:
        return flip(sequence, 0) if self._backward[direction] else sequence

    def _in_layout(self, x: Value) -> Tensor:
        return transpose(x, (1, 0, 2)) if self._batch_first else stored(x)

    def _checked(self, name: str, given: Tensor, shape: Shape) -> Tensor:
        if (given.dtype, given.shape) != (self._x.dtype, shape):
            raise SkeletonError(
                f"{name} is {given.dtype} {list(given.shape)}, and should be {self._x.dtype} {list(shape)}"
            )
        return given

    def _state(self, position: int, shape: Shape) -> Tensor:
        given = self._call.optional(position)
        if given is None:
            return stored(constant(accumulator(self._x.dtype), 0, shape))
        wanted = (shape[1], shape[0], shape[2]) if self._batch_first else shape
        return self._in_layout(widened(self._checked("an initial state", given, wanted)))

    def _read_lengths(self, batch: int) -> Tensor | None:
        """They are looked up among the possible lengths, so that any other is flagged."""
        given = self._call.optional(4, {"int32"})
        if given is None:
            return None
        if given.shape != (batch,):
            raise SkeletonError(
                f"sequence_lens has shape {list(given.shape)}, and the batch has {batch} items"
            )
        possible = index((self._steps + 1,), 0)
        operands = (possible, where(compare("less", given, 0), possible.count, given), BAD_INDEX)
        return reshape(main_op(Gather(0), operands, "int64", given.shape), (batch, 1))


def _item(x: Value, position: int) -> Tensor:
    return reshape(select(x, 0, range(position, position + 1)), x.shape[1:])


def _stored_together(states: Sequence[Value]) -> list[Tensor]:
    """An LSTM's two states share most of their work, so one job computes both."""
    if len(states) == 1:
        return [stored(states[0])]
    both = stored(where(compare("equal", index((2, 1, 1, 1), 0), 0), *states))
    return [_item(both, 0), _item(both, 1)]


def _total(biases: Sequence[Value]) -> Value | None:
    return biases[0] + biases[1] if biases else None


@operator("RNN")
def rnn(call: Call) -> Sequence[Value]:
    def cell(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        return [weights.activations[0](product(states[0], weights.recurrence) + x)]

    layer = _Layer(call, gates=1, activations=["tanh"], states=1)
    return layer.unroll(cell, _total(layer.biases))


@operator("GRU")
def gru(call: Call) -> Sequence[Value]:
    def reset_first(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        (f, g), (h,), part = weights.activations, states, weights.gates
        gates = stored(f(product(h, part(weights.recurrence, 0, 2)) + part(x, 0, 2)))
        candidate = g(product(part(gates, 1) * h, part(weights.recurrence, 2)) + part(x, 2))
        return [(1 - part(gates, 0)) * candidate + part(gates, 0) * h]

    def linear_first(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        (f, g), (h,), part = weights.activations, states, weights.gates
        linear = product(h, weights.recurrence)
        linear = stored(linear + weights.extra if weights.extra else linear)
        update, reset = (f(part(linear, gate) + part(x, gate)) for gate in (0, 1))
        return [(1 - update) * g(reset * part(linear, 2) + part(x, 2)) + update * h]

    layer = _Layer(call, gates=3, activations=["sigmoid", "tanh"], states=1)
    if call.integer("linear_before_reset", 0):
        return layer.unroll(linear_first, *(layer.biases or (None, None)))
    return layer.unroll(reset_first, _total(layer.biases))


@operator("LSTM")
def lstm(call: Call) -> Sequence[Value]:
    coupled = call.flag("input_forget")

    def cell(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        (f, g, squash), (h, c), part = weights.activations, states, weights.gates
        sums = stored(product(h, weights.recurrence) + x)

        def gate(number: int, memory: Value) -> Value:
            own = part(sums, number)
            return f(own + part(weights.extra, number) * memory if weights.extra else own)

        admit = gate(0, c)
        memory = (1 - admit if coupled else gate(2, c)) * c + admit * g(part(sums, 3))
        return gate(1, memory) * squash.unclipped(memory), memory

    layer = _Layer(call, gates=4, activations=["sigmoid", "tanh", "tanh"], states=2)
    return layer.unroll(cell, _total(layer.biases), layer.rows("P", 7, 3 * layer.hidden))
