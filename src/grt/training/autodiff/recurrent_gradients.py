"""Holds the gradient rules of RNN, GRU and LSTM: backpropagation through time.

The forward pass stays one node, which gives every step's hidden state. From those, all steps' gates and their
slopes are computed at once. What is left for each step is linear: a few products with those *factors*, and
one with the recurrent weights. `recurrent_layer` describes the shapes.
"""

from typing import NamedTuple

import numpy as np

from grt.training.autodiff.forward_node import ForwardNode, Gradients, JointRule
from grt.training.autodiff.gate_functions import Gate
from grt.training.autodiff.recurrent_layer import RecurrentLayer, matrix_gradient, split
from grt.training.autodiff.symbols import Symbol, concat

_GATES = 2  # the axis


def _steps_given(layer: RecurrentLayer, of_outputs: Gradients, state: int = 0) -> list[Symbol | None]:
    """Returns the gradient that the node's outputs give to a state at each step."""
    given = layer.state_gradient(of_outputs, state)
    return [*layer.each_step(given)] if given else [None] * layer.steps


def _total(first: Symbol | None, *others: Symbol | None) -> Symbol:
    """Adds up the terms that are there, of which there must be one."""
    total, *rest = filter(None, (first, *others))
    return sum(rest, total)


def _in_order(backwards: list[Symbol]) -> Symbol:
    return concat(backwards[::-1], 1)


def _gate_sums(layer: RecurrentLayer) -> Symbol:
    return layer.projected + layer.times(layer.previous, layer.recurrence.swap(1, 2)) + layer.recurrent_bias


def rnn(node: ForwardNode, of_outputs: Gradients) -> Gradients:
    layer = RecurrentLayer(node, ["tanh"])
    slopes = layer.each_step(layer.activate(0, _gate_sums(layer)).slope)
    of_sums: list[Symbol] = []
    carried: list[Symbol] = []
    for given, slope in reversed(list(zip(_steps_given(layer, of_outputs), slopes, strict=True))):
        of_sums.append(_total(given, *carried[-1:]) * slope)
        carried.append(layer.times(of_sums[-1], layer.recurrence))
    total = _in_order(of_sums)
    return layer.input_gradients(total, matrix_gradient(total, layer.previous), total, carried[::-1])


def gru(node: ForwardNode, of_outputs: Gradients) -> Gradients:
    layer = RecurrentLayer(node, ["sigmoid", "tanh"])
    rule = _gru_linear_first if node.call.integer("linear_before_reset", 0) else _gru_reset_first
    return rule(layer, _steps_given(layer, of_outputs))


def _gru_linear_first(layer: RecurrentLayer, given: list[Symbol | None]) -> Gradients:
    """Differentiates a GRU whose reset gate scales the recurrent product, as PyTorch's and Keras's does."""
    inputs = split(layer.projected, _GATES, 3)
    linear = split(layer.times(layer.previous, layer.recurrence.swap(1, 2)) + layer.recurrent_bias, _GATES, 3)
    update, reset = (layer.activate(0, inputs[gate] + linear[gate]) for gate in (0, 1))
    new = layer.activate(1, inputs[2] + reset.value * linear[2])
    to_new = (1 - update.value) * new.slope
    to_gates = [(layer.previous - new.value) * update.slope, to_new * linear[2] * reset.slope]
    to_linear = concat([*to_gates, to_new * reset.value], _GATES)

    of_hidden: list[Symbol] = []
    carried: list[Symbol] = []
    steps = zip(given, layer.each_step(to_linear), layer.each_step(update.value), strict=True)
    for own, factors, kept in reversed(list(steps)):
        of_hidden.append(g := _total(own, *carried[-1:]))
        carried.append(layer.times(g * factors, layer.recurrence) + g * kept)
    total = layer.counted(_in_order(of_hidden))
    of_linear, of_inputs = total * to_linear, total * concat([*to_gates, to_new], _GATES)
    return layer.input_gradients(
        of_inputs, matrix_gradient(of_linear, layer.previous), of_linear, carried[::-1]
    )


def _gru_reset_first(layer: RecurrentLayer, given: list[Symbol | None]) -> Gradients:
    """Differentiates a GRU whose reset gate scales the hidden state before the recurrent product."""
    gate_weights = layer.recurrence.select({1: range(2 * layer.hidden)})
    new_weights = layer.recurrence.select({1: range(2 * layer.hidden, 3 * layer.hidden)})
    inputs = split(layer.projected + layer.recurrent_bias, _GATES, 3)
    linear = split(layer.times(layer.previous, gate_weights.swap(1, 2)), _GATES, 2)
    update, reset = (layer.activate(0, inputs[gate] + linear[gate]) for gate in (0, 1))
    recalled = reset.value * layer.previous
    new = layer.activate(1, inputs[2] + layer.times(recalled, new_weights.swap(1, 2)))
    to_gates = concat([(layer.previous - new.value) * update.slope, layer.previous * reset.slope], _GATES)
    is_update = layer.previous.constant([[1], [0]]) > 0

    of_gates: list[Symbol] = []
    of_new: list[Symbol] = []
    carried: list[Symbol] = []
    factors = map(layer.each_step, ((1 - update.value) * new.slope, to_gates, update.value, reset.value))
    for own, to_new, to_both, kept, let_in in reversed(list(zip(given, *factors, strict=True))):
        g = _total(own, *carried[-1:])
        of_new.append(g * to_new)
        of_recalled = layer.times(of_new[-1], new_weights)
        of_gates.append(is_update.where(g, of_recalled) * to_both)
        carried.append(layer.times(of_gates[-1], gate_weights) + g * kept + of_recalled * let_in)
    parts = _in_order(of_gates), _in_order(of_new)
    of_recurrence = concat(list(map(matrix_gradient, parts, (layer.previous, recalled))), 1)
    total = concat(parts, _GATES)
    return layer.input_gradients(total, of_recurrence, total, carried[::-1])


class _LstmCell:
    """An LSTM's gates and memory at every step. ONNX orders the gates input, output, forget, cell."""

    def __init__(self, node: ForwardNode, layer: RecurrentLayer) -> None:
        self._layer, self.coupled = layer, node.call.flag("input_forget")
        given = node.optional(7)
        self.peepholes = split(given.reshape(-1, 1, 3, layer.hidden), _GATES, 3) if given else []
        sums = split(_gate_sums(layer), _GATES, 4)
        self.candidate = layer.activate(1, sums[3])
        self.memory = self._memory_by_steps(sums) if self.peepholes else self._memory_by_doubling(sums)
        self.previous = layer.shifted(self.memory, layer.initial_state(1))
        self.input, self.forget = self._input_and_forget(sums[0], sums[2], self.previous)
        self.output = self._gate(1, sums[1], self.memory)
        self.squashed = layer.activate(2, self.memory, clipped=False)

    def _gate(self, number: int, own_sum: Symbol, memory: Symbol) -> Gate:
        return self._layer.activate(
            0, own_sum + self.peepholes[number] * memory if self.peepholes else own_sum
        )

    def _input_and_forget(self, input_sum: Symbol, forget_sum: Symbol, memory: Symbol) -> tuple[Gate, Gate]:
        gate = self._gate(0, input_sum, memory)
        if self.coupled:
            return gate, Gate(1 - gate.value, gate.slope * 0)
        return gate, self._gate(2, forget_sum, memory)

    def _memory_by_doubling(self, sums: list[Symbol]) -> Symbol:
        """Solves `memory = kept * previous + added` with a parallel scan, in log2(steps) rounds."""
        layer, initial = self._layer, self._layer.initial_state(1)
        gate, forget = self._input_and_forget(sums[0], sums[2], initial)
        kept = layer.counted(forget.value)
        memory = layer.counted(gate.value * self.candidate.value) + kept * layer.at_first_step(initial)
        for doubling in range((layer.steps - 1).bit_length()):
            memory += kept * layer.delayed(memory, 1 << doubling)
            kept *= layer.delayed(kept, 1 << doubling)
        return memory

    def _memory_by_steps(self, sums: list[Symbol]) -> Symbol:
        """Takes the steps one by one, since with peepholes the gates depend on the memory."""
        layer = self._layer
        starts = layer.at_first_step(layer.initial_state(1))
        counts = starts.constant(1).expand((*starts.shape[:2], 1, 1))
        sequences = map(layer.each_step, (sums[0], sums[2], self.candidate.value, starts, counts))
        memories: list[Symbol] = []
        for input_sum, forget_sum, candidate, start, counted in zip(*sequences, strict=True):
            memory = _total(start, *memories[-1:])
            gate, forget = self._input_and_forget(input_sum, forget_sum, memory)
            memories.append((forget.value * memory + gate.value * candidate) * counted)
        return concat(memories, 1)


class _LstmFactors(NamedTuple):
    to_memory: Symbol  # from the hidden state's gradient
    to_sums: Symbol  # from the hidden state's gradient for the output gate, and else from the memory's
    to_previous: Symbol  # from the memory's gradient to that of the memory before it


def _lstm_factors(cell: _LstmCell) -> _LstmFactors:
    added = cell.candidate.value - cell.previous if cell.coupled else cell.candidate.value
    to_input, to_forget = added * cell.input.slope, cell.previous * cell.forget.slope
    to_output = cell.squashed.value * cell.output.slope
    to_memory, to_previous = cell.output.value * cell.squashed.slope, cell.forget.value
    if cell.peepholes:
        to_memory += to_output * cell.peepholes[1]
        to_previous += to_input * cell.peepholes[0] + to_forget * cell.peepholes[2]
    to_sums = concat([to_input, to_output, to_forget, cell.input.value * cell.candidate.slope], _GATES)
    return _LstmFactors(to_memory, to_sums, to_previous)


def lstm(node: ForwardNode, of_outputs: Gradients) -> Gradients:
    layer = RecurrentLayer(node, ["sigmoid", "tanh", "tanh"])
    cell = _LstmCell(node, layer)
    is_output = node.x.constant(np.arange(4).reshape(4, 1) == 1) > 0
    given = [_steps_given(layer, of_outputs, state) for state in (0, 1)]
    factors = [_LstmFactors(*step) for step in zip(*map(layer.each_step, _lstm_factors(cell)), strict=True)]

    of_sums: list[Symbol] = []
    carried = [node.x.constant(0)]
    remembered: list[Symbol] = []
    for step in reversed(range(layer.steps)):
        of_hidden = _total(given[0][step], carried[-1])
        of_memory = _total(given[1][step], of_hidden * factors[step].to_memory, *remembered[-1:])
        of_sums.append(is_output.where(of_hidden, of_memory) * factors[step].to_sums)
        carried.append(layer.times(of_sums[-1], layer.recurrence))
        remembered.append(of_memory * factors[step].to_previous)
    total = _in_order(of_sums)
    of_recurrence = matrix_gradient(total, layer.previous)
    gradients = layer.input_gradients(total, of_recurrence, total, carried[:0:-1], remembered[::-1])
    if peepholes := node.optional(7):
        seen = concat([cell.previous, cell.memory, cell.previous], _GATES)
        gradients.append((total.select({_GATES: range(3)}) * seen).sum([1]).reshape(*peepholes.shape))
    return gradients


JOINT_RULES: dict[str, JointRule] = {"RNN": rnn, "GRU": gru, "LSTM": lstm}
