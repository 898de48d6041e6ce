"""One step of an RNN, a GRU or an LSTM, in operators that numpy's arrays and PyTorch's tensors both have."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuspec.shaders import Recurrence

Values = Any  # an array or a tensor, [directions, batch, columns]


class Cells(NamedTuple):
    """The cells' equations, given the two functions that each engine writes in its own way."""

    activate: Callable[..., Values]  # takes a gate's function, its argument, and optionally `clipped`
    quantised: Callable[[Values], Values]

    def step(
        self, op: Recurrence, x: Values, weights: Values, extra: Values | None, states: Sequence[Values]
    ) -> list[Values]:
        """Returns the next states. `extra` is a GRU's recurrent bias, or an LSTM's peepholes."""
        if op.cell == "rnn":
            return [self.activate(op.functions[0], states[0] @ weights + x)]
        cell = self._gru if op.cell in ("gru", "gru_linear_first") else self._lstm
        return cell(op, x, weights, extra, states)

    def _gru(
        self, op: Recurrence, x: Values, weights: Values, bias: Values | None, states: Sequence[Values]
    ) -> list[Values]:
        (f, g), (hidden,) = op.functions, states
        given, matrices = _gates(x, 3), _gates(weights, 3)
        if op.cell == "gru_linear_first":
            linear = _gates(hidden @ weights if bias is None else hidden @ weights + bias, 3)
            update = self.activate(f, linear[0] + given[0])
            recalled = self.activate(f, linear[1] + given[1]) * linear[2]
        else:
            update = self.activate(f, hidden @ matrices[0] + given[0])
            recalled = (self.activate(f, hidden @ matrices[1] + given[1]) * hidden) @ matrices[2]
        return [(1 - update) * self.activate(g, recalled + given[2]) + update * hidden]

    def _lstm(
        self, op: Recurrence, x: Values, weights: Values, peepholes: Values | None, states: Sequence[Values]
    ) -> list[Values]:
        (f, g, squash), (hidden, memory) = op.functions, states
        sums = _gates((self.quantised(hidden) if op.quantises_state else hidden) @ weights + x, 4)

        def gate(number: int, seen: Values) -> Values:
            own = sums[number]
            return self.activate(f, own if peepholes is None else own + _gates(peepholes, 3)[number] * seen)

        input_gate = gate(0, memory)
        forget_gate = 1 - input_gate if op.cell == "lstm_coupled" else gate(2, memory)
        memory = forget_gate * memory + input_gate * self.activate(g, sums[3])
        return [gate(1, memory) * self.activate(squash, memory, clipped=False), memory]


def _gates(x: Values, count: int) -> list[Values]:
    width = x.shape[-1] // count
    return [x[..., gate * width : (gate + 1) * width] for gate in range(count)]
