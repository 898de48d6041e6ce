"""Lowers ONNX's RNN, GRU and LSTM operators.

A fixed number of time steps is unrolled. If it varies, one main op, `Recurrence`, takes all the steps.

The inputs of all steps are multiplied by their weights at once, before the loop. The two directions advance
in the same jobs, the backward one over a reversed view of time. With `sequence_lens`, a step past the end of
a batch item leaves that item's state as it was, which also makes the backward direction start at the right
place.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuspec.shaders import CellKind, GateFunction, Gather, Recurrence, Shape
from gpuspec.sizes import varies
from gpustack.compiler.assumptions import at_most, same_shape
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
from gpustack.compiler.operators.matmul import product, transpose_matrices
from gpustack.compiler.operators.recurrent_activations import GateActivation, read_activations
from gpustack.compiler.operators.size_demands import require_fixed
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator, own_operator
from gpustack.compiler.views import broadcast, concatenate, flip, reshape, select, transpose
from gpustack.skeleton import SkeletonError

MAX_STEPS = 16_384


class _Weights(NamedTuple):
    """The parameters of a time step. Like its inputs and states, tensors are [directions, rows, columns]."""

    recurrence: Tensor
    extra: Tensor | None  # an LSTM's peepholes, or the bias of a GRU's recurrence
    activations: tuple[GateActivation, ...]

    def gates(self, x: Value, first: int, count: int = 1) -> Tensor:
        """Returns the columns of `x` that belong to `count` gates, starting at gate number `first`."""
        hidden = self.recurrence.shape[1]
        return select(x, 2, range(first * hidden, (first + count) * hidden))


# A cell computes the next states from the weights, one step's projected input and the current states.
_Advance = Callable[[_Weights, Tensor, Sequence[Tensor]], Sequence[Value]]


class _Cell(NamedTuple):
    """A time step, as a function to unroll and as the settings with which `Recurrence` does the same."""

    advance: _Advance
    kind: CellKind
    quantises_state: bool = False


class _RecurrentNode:
    """An RNN, GRU or LSTM node, whose inputs it checks and over whose time steps it runs a cell."""

    def __init__(self, call: Call, gates: int, activations: Sequence[str], states: int) -> None:
        self._call = call
        self._batch_first = call.flag("layout", since=14)
        x = call.input(0, FLOATS)
        recurrence = call.input(2)
        if x.rank != 3 or recurrence.rank != 3:
            raise SkeletonError(
                f"X and R must have 3 axes, not shapes {list(x.shape)}, {list(recurrence.shape)}"
            )
        self._x = self._swap_if_batch_first(x)
        self._steps, batch, features = self._x.shape
        if not at_most(1, self._steps) or (not varies(self._steps) and self._steps > MAX_STEPS):
            raise SkeletonError(
                f"a sequence must have from 1 to {MAX_STEPS:,} steps, not {self._steps:,}; "
                "feed a long one in pieces, passing the state on"
            )
        direction = call.choice("direction", "forward", "reverse", "bidirectional")
        self._backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        self.directions = len(self._backward)
        stated = call.integer("hidden_size", 0 if varies(recurrence.shape[2]) else recurrence.shape[2])
        self.hidden = stated or recurrence.shape[2]
        require_fixed("the hidden size", self.hidden)
        self._activations = read_activations(call, activations, self.directions)

        width = gates * self.hidden
        self._projection = transpose_matrices(
            self._check_input("W", call.input(1), (self.directions, width, features))
        )
        recurrence = self._check_input("R", recurrence, (self.directions, width, self.hidden))
        self._recurrence = transpose_matrices(widened(recurrence))
        bias = self.optional_rows("B", 3, 2 * width)
        self.biases = [select(bias, 2, range(at, at + width)) for at in (0, width)] if bias else []
        state_shape = (self.directions, batch, self.hidden)
        self._initial = [self._read_initial_state(5 + number, state_shape) for number in range(states)]
        self._lengths = self._read_lengths(batch)

    def optional_rows(self, name: str, position: int, width: int) -> Tensor | None:
        """Takes an optional input that has a row for each direction, as [directions, 1, width]."""
        given = self._call.optional(position)
        if given is None:
            return None
        return reshape(
            widened(self._check_input(name, given, (self.directions, width))), (self.directions, 1, width)
        )

    def run(self, cell: _Cell, bias: Value | None, extra: Tensor | None = None) -> list[Value]:
        """Applies `cell` at every step, and returns the operator's outputs: Y, and then the final states."""
        together = len(set(self._activations)) == 1
        groups = [range(self.directions)] if together else [range(1), range(1, 2)]
        runs = [self._run_directions(cell, group, stored(bias) if bias else None, extra) for group in groups]
        sequences = [sequence for group_sequences, _ in runs for sequence in group_sequences]
        y = sequences[0] if len(sequences) == 1 else concatenate(sequences, 1)
        finals = [
            parts[0] if together else concatenate(parts, 0)
            for parts in zip(*(states for _, states in runs), strict=True)
        ]
        if self._lengths:  # an empty sequence has no last state
            finals = [where(compare("less", 0, self._lengths), state, 0) for state in finals]
        outputs = [
            transpose(y, (2, 0, 1, 3)) if self._batch_first else y,
            *map(self._swap_if_batch_first, finals),
        ]
        return [cast(output, self._x.dtype) for output in outputs]

    def _run_directions(
        self, cell: _Cell, group: range, bias: Tensor | None, extra: Tensor | None
    ) -> tuple[list[Value], list[Tensor]]:
        """Runs a group of directions together.

        Returns the outputs of each, as [steps, 1, batch, hidden], and the group's final states.
        """
        weights = _Weights(
            select(self._recurrence, 0, group), extra and select(extra, 0, group), self._activations[group[0]]
        )
        projected = concatenate([self._project_inputs(direction, bias) for direction in group], 1)
        active = self._lengths and concatenate(
            [self._active_steps(direction, self._lengths) for direction in group], 1
        )
        states = [select(state, 0, group) for state in self._initial]
        take_steps = _take_steps_in_one_job if varies(self._steps) or cell.quantises_state else _unroll
        history, states = take_steps(cell, weights, projected, active, states)
        own = (select(history, 1, range(lane, lane + 1)) for lane in range(len(group)))
        return list(map(self._orient_time, own, group)), states

    def _project_inputs(self, direction: int, bias: Tensor | None) -> Value:
        """Returns every step's input times W, plus the bias, in the direction's order of time."""
        x = self._orient_time(self._x, direction)
        y = product(reshape(x, (self._steps, 1, *x.shape[1:])), _item(self._projection, direction))
        return y + _item(bias, direction) if bias else y

    def _active_steps(self, direction: int, lengths: Tensor) -> Value:
        """Returns whether each of a direction's steps lies within each batch item's length."""
        step = index((self._steps, 1, 1, 1), 0)
        return compare("less", self._steps - 1 - step if self._backward[direction] else step, lengths)

    def _orient_time(self, sequence: Tensor, direction: int) -> Tensor:
        """Reverses the time axis if the direction is backward."""
        return flip(sequence, 0) if self._backward[direction] else sequence

    def _swap_if_batch_first(self, x: Value) -> Tensor:
        """Swaps the first two axes if the node puts the batch first. The swap is its own inverse."""
        return transpose(x, (1, 0, 2)) if self._batch_first else stored(x)

    def _check_input(self, name: str, given: Tensor, shape: Shape) -> Tensor:
        if given.dtype != self._x.dtype or not same_shape(given.shape, shape):
            raise SkeletonError(
                f"{name} is {given.dtype} {list(given.shape)}, and should be {self._x.dtype} {list(shape)}"
            )
        return given

    def _read_initial_state(self, position: int, shape: Shape) -> Tensor:
        """Takes an initial state, which is zeros if it is omitted."""
        given = self._call.optional(position)
        if given is None:
            return stored(constant(accumulator(self._x.dtype), 0, shape))
        wanted = (shape[1], shape[0], shape[2]) if self._batch_first else shape
        return self._swap_if_batch_first(widened(self._check_input("an initial state", given, wanted)))

    def _read_lengths(self, batch: int) -> Tensor | None:
        """Takes sequence_lens. Each is looked up among the possible lengths, so that any other is flagged."""
        given = self._call.optional(4, {"int32"})
        if given is None:
            return None
        if not same_shape(given.shape, (batch,)):
            raise SkeletonError(
                f"sequence_lens has shape {list(given.shape)}, and the batch has {batch} items"
            )
        possible = index((self._steps + 1,), 0)
        operands = (possible, where(compare("less", given, 0), possible.count, given), BAD_INDEX)
        return reshape(main_op(Gather(0), operands, "int64", given.shape), (batch, 1))


def _unroll(
    cell: _Cell, weights: _Weights, projected: Tensor, active: Tensor | None, states: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Returns each step's hidden state, as [steps, directions, batch, hidden], and the final states."""
    steps, shape = projected.shape[0], states[0].shape
    kernels = []
    for step in range(steps):
        advanced = cell.advance(weights, _item(projected, step), states)
        if active:
            advanced = [where(_item(active, step), *pair) for pair in zip(advanced, states, strict=True)]
        states = _store_states(advanced)
        output = where(_item(active, step), states[0], 0) if active else states[0]
        kernels.append(Kernel(output, dense_strides(shape), step * output.count))
    return assemble(states[0].dtype, (steps, *shape), kernels), states


def _take_steps_in_one_job(
    cell: _Cell, weights: _Weights, projected: Tensor, active: Tensor | None, states: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Returns the same as `_unroll`."""
    steps, shape = projected.shape[0], states[0].shape
    initial = concatenate([reshape(state, (1, *shape)) for state in states], 0)
    counted = broadcast(active or constant("bool", 1), (*projected.shape[:3], 1))
    operands = [projected, weights.recurrence, initial, counted, *filter(None, [weights.extra])]
    functions = tuple(GateFunction(*activation) for activation in weights.activations)
    kind = Recurrence(cell.kind, functions, cell.quantises_state)
    result = stored(main_op(kind, operands, initial.dtype, (steps + len(states), *shape)))
    return select(result, 0, span(0, steps)), [_item(result, steps + number) for number in range(len(states))]


def _item(x: Value, position: int) -> Tensor:
    return reshape(select(x, 0, span(position, position + 1)), x.shape[1:])


def _store_states(states: Sequence[Value]) -> list[Tensor]:
    """Stores the states. An LSTM's two share most of their work, so one job computes both."""
    if len(states) == 1:
        return [stored(states[0])]
    both = stored(where(compare("equal", index((2, 1, 1, 1), 0), 0), *states))
    return [_item(both, 0), _item(both, 1)]


def _sum_biases(biases: Sequence[Value]) -> Value | None:
    return biases[0] + biases[1] if biases else None


@operator("RNN")
def rnn(call: Call) -> Sequence[Value]:
    def cell(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        return [weights.activations[0](product(states[0], weights.recurrence) + x)]

    node = _RecurrentNode(call, gates=1, activations=["tanh"], states=1)
    return node.run(_Cell(cell, "rnn"), _sum_biases(node.biases))


@operator("GRU")
def gru(call: Call) -> Sequence[Value]:
    def reset_first(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        f, g = weights.activations
        h = states[0]
        part = weights.gates
        gates = stored(f(product(h, part(weights.recurrence, 0, 2)) + part(x, 0, 2)))
        candidate = g(product(part(gates, 1) * h, part(weights.recurrence, 2)) + part(x, 2))
        return [(1 - part(gates, 0)) * candidate + part(gates, 0) * h]

    def linear_first(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        f, g = weights.activations
        h = states[0]
        part = weights.gates
        linear = product(h, weights.recurrence)
        linear = stored(linear + weights.extra if weights.extra else linear)
        update = f(part(linear, 0) + part(x, 0))
        reset = f(part(linear, 1) + part(x, 1))
        return [(1 - update) * g(reset * part(linear, 2) + part(x, 2)) + update * h]

    node = _RecurrentNode(call, gates=3, activations=["sigmoid", "tanh"], states=1)
    if call.integer("linear_before_reset", 0):
        input_bias, recurrence_bias = node.biases or (None, None)
        return node.run(_Cell(linear_first, "gru_linear_first"), input_bias, recurrence_bias)
    return node.run(_Cell(reset_first, "gru"), _sum_biases(node.biases))


@operator("LSTM")
def lstm(call: Call) -> Sequence[Value]:
    return _lower_lstm(call, quantises_state=False)


@own_operator("QuantisedStateLSTM", sizes=())
def quantised_state_lstm(call: Call) -> Sequence[Value]:
    """Lowers an LSTM that quantises its hidden state anew for each step's product, as onnxruntime's does."""
    return _lower_lstm(call, quantises_state=True)


def _lower_lstm(call: Call, quantises_state: bool) -> Sequence[Value]:
    coupled = call.flag("input_forget")

    def cell(weights: _Weights, x: Tensor, states: Sequence[Tensor]) -> Sequence[Value]:
        f, g, squash = weights.activations
        h, c = states
        part = weights.gates
        sums = stored(product(h, weights.recurrence) + x)

        def gate(number: int, memory: Value) -> Value:
            own = part(sums, number)
            return f(own + part(weights.extra, number) * memory if weights.extra else own)

        input_gate = gate(0, c)
        forget_gate = 1 - input_gate if coupled else gate(2, c)
        memory = forget_gate * c + input_gate * g(part(sums, 3))
        return gate(1, memory) * squash.unclipped(memory), memory

    node = _RecurrentNode(call, gates=4, activations=["sigmoid", "tanh", "tanh"], states=2)
    kind = _Cell(cell, "lstm_coupled" if coupled else "lstm", quantises_state)
    return node.run(kind, _sum_biases(node.biases), node.optional_rows("P", 7, 3 * node.hidden))
