"""Lowers ONNX's RNN, GRU and LSTM operators.

The inputs of all steps are multiplied by their weights at once. One main op, `Recurrence`, then takes all the
steps. The two directions advance in the same job, the backward one over a reversed order of time. With
`sequence_lens`, a step past the end of a batch item leaves that item's state as it was, which also makes the
backward direction start at the right place.
"""

from collections.abc import Sequence

from gpuspec.shaders import CellKind, Gather, Recurrence, Shape
from gpuspec.sizes import varies
from gpustack.compiler.assumptions import at_most, require_fixed, same_shape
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
    copy,
    dense_strides,
    index,
    main_op,
    stored,
    where,
    widened,
)
from gpustack.compiler.operators.matmul import product, transpose_matrices
from gpustack.compiler.operators.recurrent_activations import read_activations
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator, own_operator
from gpustack.compiler.views import broadcast, concatenate, flip, reshape, select, transpose
from gpustack.skeleton import SkeletonError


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
        if not at_most(1, self._steps):
            raise SkeletonError("a sequence must have at least 1 step")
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
        # The GPU reads the weights of a hidden unit as one row, in the type in which they are stored.
        self._recurrence = transpose_matrices(_with_dense_rows(recurrence))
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
        rows = widened(self._check_input(name, given, (self.directions, width)))
        return reshape(_with_dense_rows(rows), (self.directions, 1, width))

    def run(
        self, cell: CellKind, bias: Value | None, extra: Tensor | None = None, quantises_state: bool = False
    ) -> list[Value]:
        """Applies `cell` at every step, and returns the operator's outputs: Y, and then the final states.

        `extra` is an LSTM's peepholes, or the bias of a GRU's recurrence.
        """
        together = len(set(self._activations)) == 1
        groups = [range(self.directions)] if together else [range(1), range(1, 2)]
        bias = stored(bias) if bias else None
        runs = [
            self._run_directions(
                Recurrence(cell, self._activations[group[0]], quantises_state), group, bias, extra
            )
            for group in groups
        ]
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
        self, kind: Recurrence, group: range, bias: Value | None, extra: Tensor | None
    ) -> tuple[list[Value], list[Tensor]]:
        """Runs a group of directions together.

        Returns the outputs of each, as [steps, 1, batch, hidden], and the group's final states.
        """
        steps, projected = self._steps, self._project_inputs(group, bias)
        active: Value = constant("bool", 1)
        if self._lengths:
            active = concatenate([self._active_steps(direction, self._lengths) for direction in group], 1)
        states = [select(state, 0, group) for state in self._initial]
        shape = states[0].shape
        operands = [
            projected,
            select(self._recurrence, 0, group),
            concatenate([reshape(state, (1, *shape)) for state in states], 0),
            broadcast(active, (*projected.shape[:3], 1)),
            *([select(extra, 0, group)] if extra else []),
        ]
        result = stored(main_op(kind, operands, projected.dtype, (steps + len(states), *shape)))
        history = select(result, 0, span(0, steps))
        own = (select(history, 1, range(lane, lane + 1)) for lane in range(len(group)))
        finals = [_item(result, steps + number) for number in range(len(states))]
        return list(map(self._orient_time, own, group)), finals

    def _project_inputs(self, group: range, bias: Value | None) -> Tensor:
        """Returns every step's input times W, plus the bias, in each direction's order of time.

        It is the results that are stored in reverse, so that the inputs stay one tall matrix.
        """
        steps, batch, features = self._x.shape
        x = reshape(self._x, (steps, 1, batch, features))
        shape = (steps, len(group), batch, self._projection.shape[2])
        step, lane, *inner = dense_strides(shape)
        kernels = []
        for number, direction in enumerate(group):
            y = product(x, _item(self._projection, direction))
            first, onward = ((steps - 1) * step, -step) if self._backward[direction] else (0, step)
            biased = y + _item(bias, direction) if bias else y
            kernels.append(Kernel(biased, (onward, lane, *inner), first + number * lane))
        return assemble(accumulator(x.dtype), shape, kernels)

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


def _with_dense_rows(x: Value) -> Tensor:
    return x if isinstance(x, Tensor) and x.strides[-1] == 1 else copy(x)


def _item(x: Value, position: int) -> Tensor:
    return reshape(select(x, 0, span(position, position + 1)), x.shape[1:])


def _sum_biases(biases: Sequence[Value]) -> Value | None:
    return biases[0] + biases[1] if biases else None


@operator("RNN")
def rnn(call: Call) -> Sequence[Value]:
    node = _RecurrentNode(call, gates=1, activations=["tanh"], states=1)
    return node.run("rnn", _sum_biases(node.biases))


@operator("GRU")
def gru(call: Call) -> Sequence[Value]:
    node = _RecurrentNode(call, gates=3, activations=["sigmoid", "tanh"], states=1)
    if call.integer("linear_before_reset", 0):
        input_bias, recurrence_bias = node.biases or (None, None)
        return node.run("gru_linear_first", input_bias, recurrence_bias)
    return node.run("gru", _sum_biases(node.biases))


@operator("LSTM")
def lstm(call: Call) -> Sequence[Value]:
    return _lower_lstm(call, quantises_state=False)


@own_operator("QuantisedStateLSTM")
def quantised_state_lstm(call: Call) -> Sequence[Value]:
    """Lowers an LSTM that quantises its hidden state anew for each step's product, as onnxruntime's does."""
    return _lower_lstm(call, quantises_state=True)


def _lower_lstm(call: Call, quantises_state: bool) -> Sequence[Value]:
    cell: CellKind = "lstm_coupled" if call.flag("input_forget") else "lstm"
    node = _RecurrentNode(call, gates=4, activations=["sigmoid", "tanh", "tanh"], states=2)
    return node.run(
        cell, _sum_biases(node.biases), node.optional_rows("P", 7, 3 * node.hidden), quantises_state
    )
