"""Arranges the tensors of an RNN, GRU or LSTM node for `recurrent_gradients`, and their gradients back.

A *sequence* here has the shape [directions, steps * batch, gates, hidden], with each direction's steps in the
order in which it takes them. One step of it, or a state, has the shape [directions, batch, gates, hidden].
Hidden states count as one gate.
"""

from collections.abc import Sequence

import numpy as np

from gpustack.compiler.operators.recurrent_activations import read_activations
from gpustack.skeleton import UnsupportedOperator
from grt.training.autodiff.forward_node import ForwardNode, Gradients
from grt.training.autodiff.gate_functions import Gate, activate
from grt.training.autodiff.symbols import Symbol, concat

MAX_TIME_STEPS = 2048  # Each adds about ten nodes to the graph.

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_INITIAL_STATES = 5  # the position of the first among the node's inputs


class RecurrentLayer:
    """One recurrent node. `functions` names the default activation functions of one direction."""

    def __init__(self, node: ForwardNode, functions: Sequence[str]) -> None:
        self._node = node
        self._batch_first = node.call.flag("layout", since=14)
        self._backward = _BACKWARD[node.call.choice("direction", *_BACKWARD)]
        self._directions = len(self._backward)
        self._functions = read_activations(node.call, functions, self._directions)
        x = self._swapped(node.x)
        self.steps, self.batch, _ = x.shape
        if self.steps > MAX_TIME_STEPS:
            raise UnsupportedOperator(
                f"it takes {self.steps:,} time steps, and at most {MAX_TIME_STEPS:,} can be trained; "
                "cut the sequences into shorter ones"
            )
        self.recurrence = node.input(2)
        self.hidden = self.recurrence.shape[2]
        self._x = self._in_own_order(x.reshape(1, *x.shape).expand((self._directions, *x.shape)))
        self._active = self._active_steps(node.optional(4))

        y = self._from_output(node.y)
        self.previous = self.shifted(y, self.initial_state(0))  # the hidden state that each step starts from
        self.projected = self.times(self._x, node.input(1).swap(1, 2))  # the inputs' part of the gates
        self.recurrent_bias = x.constant(np.zeros((1, 1, self.projected.shape[2], 1)))
        if bias := node.optional(3):
            input_bias, self.recurrent_bias = split(bias.reshape(self._directions, 1, -1, self.hidden), 2, 2)
            self.projected += input_bias

    def times(self, sequence: Symbol, matrices: Symbol) -> Symbol:
        """Multiplies a sequence or a step, with its gates side by side, by a matrix for each direction."""
        return (_rows(sequence) @ matrices).reshape(*sequence.shape[:2], -1, self.hidden)

    def activate(self, number: int, x: Symbol, clipped: bool = True) -> Gate:
        """Applies each direction's activation function of this number."""
        functions = list(dict.fromkeys(own[number] for own in self._functions))
        parts = zip(functions, split(x, 0, len(functions)), strict=True)
        gates = [activate(function, part, clipped) for function, part in parts]
        return Gate(concat([gate.value for gate in gates]), concat([gate.slope for gate in gates]))

    def initial_state(self, number: int) -> Symbol:
        shape = (self._directions, self.batch, 1, self.hidden)
        given = self._node.optional(_INITIAL_STATES + number)
        return self._swapped(given).reshape(*shape) if given else self._x.constant(0).expand(shape)

    def shifted(self, states: Symbol, initial: Symbol) -> Symbol:
        """Returns the state before each step, given those after each."""
        return self._ends(1).where(self._repeated(initial), self.delayed(states, 1))

    def delayed(self, sequence: Symbol, steps: int) -> Symbol:
        """Moves a sequence this many steps later, or earlier if that is negative."""
        return sequence.pad_to([steps * self.batch, 0, 0], sequence.shape[1:])

    def at_first_step(self, state: Symbol) -> Symbol:
        """Returns a sequence that has `state` at each example's first step, and zeros elsewhere."""
        return self._ends(1).where(self._repeated(state))

    def counted(self, sequence: Symbol) -> Symbol:
        """Returns a sequence with zeros at the steps that lie past an example's length."""
        return (self._active > 0).where(sequence) if self._node.optional(4) else sequence

    def each_step(self, sequence: Symbol) -> list[Symbol]:
        """Returns the steps of a sequence, which are zeros past an example's length."""
        return split(self.counted(sequence), 1, self.steps)

    def state_gradient(self, of_outputs: Gradients, number: int) -> Symbol | None:
        """Returns the gradient that the node's outputs give to one of its states, as a sequence."""
        total = self._from_output(of_outputs[0]) if number == 0 and of_outputs[0] else None
        if final := of_outputs[1 + number] if 1 + number < len(of_outputs) else None:
            state = self._swapped(final).reshape(self._directions, self.batch, 1, self.hidden)
            at_last_step = self._ends(-1).where(self._repeated(state))
            total = total + at_last_step if total else at_last_step
        return total

    def input_gradients(
        self, of_projected: Symbol, of_recurrence: Symbol, of_recurrent_bias: Symbol, *carried: list[Symbol]
    ) -> list[Symbol | None]:
        """Returns the gradients of the node's inputs, up to its initial states.

        `of_projected` and `of_recurrent_bias` are sequences. `carried` has, for each state, what each step
        passes to the one before it.
        """
        of_x = (_rows(of_projected) @ self._node.input(1)).reshape(
            self._directions, self.steps, self.batch, -1
        )
        of_x = self._flipped(of_x).summed_to((self.steps, *of_x.shape[2:]))
        of_bias = concat([_rows(part.sum([1])) for part in (of_projected, of_recurrent_bias)], 2)
        return [
            self._swapped(of_x),
            matrix_gradient(of_projected, self._x),
            of_recurrence,
            of_bias.reshape(self._directions, -1),
            None,
            *map(self._initial_gradient, carried),
        ]

    def _initial_gradient(self, carried: Sequence[Symbol]) -> Symbol:
        first = carried[0]
        if self._node.optional(4):
            first = self._ends(1).where(concat(carried, 1))
            first = first.reshape(self._directions, self.steps, self.batch, self.hidden).sum([1])
        return self._swapped(first.reshape(self._directions, self.batch, self.hidden))

    def _active_steps(self, lengths: Symbol | None) -> Symbol:
        """Returns a sequence that is 1 within each example's length, and 0 past it."""
        shape = (self._directions, self.steps, self.batch, 1)
        if not lengths:
            return self._in_own_order(self._x.constant(np.ones(shape)))
        time = self._x.constant(np.arange(self.steps).reshape(-1, 1, 1))
        within = time < lengths.op("CastLike", time).reshape(self.batch, 1)
        return self._in_own_order(within.where(1).expand(shape))

    def _ends(self, side: int) -> Symbol:
        """Returns whether each step is an example's first, if `side` is 1, or its last, if that is -1."""
        return self._active > self.delayed(self._active, side)

    def _repeated(self, state: Symbol) -> Symbol:
        every_step = (self._directions, self.steps, self.batch, self.hidden)
        repeated = state.reshape(self._directions, 1, self.batch, self.hidden).expand(every_step)
        return repeated.reshape(self._directions, -1, 1, self.hidden)

    def _from_output(self, y: Symbol) -> Symbol:
        return self._in_own_order(y.transpose(2, 1, 0, 3) if self._batch_first else y.swap(0, 1))

    def _in_own_order(self, x: Symbol) -> Symbol:
        """Makes a sequence of a tensor [directions, steps, batch, columns] in which time runs forward."""
        return self._flipped(x).reshape(self._directions, self.steps * self.batch, 1, x.shape[3])

    def _flipped(self, x: Symbol) -> Symbol:
        """Reverses the second axis, which is time, in the backward direction."""
        parts = zip(split(x, 0, self._directions), self._backward, strict=True)
        return concat(
            [part.op("Slice", [-1], [-self.steps - 1], [1], [-1]) if back else part for part, back in parts]
        )

    def _swapped(self, x: Symbol) -> Symbol:
        return x.swap(0, 1) if self._batch_first else x


def split(x: Symbol, axis: int, count: int) -> list[Symbol]:
    """Cuts a tensor into equal parts, with one node."""
    if count == 1:
        return [x]
    parts = x.builder.apply("Split", [x.edge], {"axis": axis, "num_outputs": count}, count)
    return [Symbol(x.builder, part) for part in parts]


def matrix_gradient(of_product: Symbol, operand: Symbol) -> Symbol:
    """Returns the gradient of the matrices by whose transposes the sequence `operand` was multiplied."""
    return _rows(of_product).swap(1, 2) @ _rows(operand)


def _rows(sequence: Symbol) -> Symbol:
    return sequence.reshape(*sequence.shape[:2], sequence.shape[2] * sequence.shape[3])
