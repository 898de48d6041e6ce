"""Reads the activation functions that an RNN, GRU or LSTM node names in its attributes, for `recurrent`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpustack.compiler.call import Call
from gpustack.compiler.ir import Value, apply, compare, where
from gpustack.skeleton import SkeletonError


def _softplus(x: Value) -> Value:
    return apply("max", x, 0) + apply("log", apply("exp", apply("neg", apply("abs", x))) + 1)


# Each function, and the defaults of the alpha and beta that it takes. None means that there is no default.
_FUNCTIONS: Mapping[str, tuple[Callable[..., Value], tuple[float | None, ...]]] = {
    "relu": (lambda x: apply("max", x, 0), ()),
    "tanh": (lambda x: apply("tanh", x), ()),
    "sigmoid": (lambda x: apply("div", 1, apply("exp", apply("neg", x)) + 1), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: where(compare("less", x, 0), x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: where(compare("less", alpha, x), x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, (None, None)),
    "hardsigmoid": (lambda x, alpha, beta: apply("min", apply("max", x * alpha + beta, 0), 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: where(compare("less", x, 0), (apply("exp", x) - 1) * alpha, x), (1.0,)),
    "softsign": (lambda x: x / (apply("abs", x) + 1), ()),
    "softplus": (_softplus, ()),
}


class GateActivation(NamedTuple):
    """An activation function with its alpha and beta. A call first clips its argument to ±`clip`, if set."""

    name: str
    parameters: tuple[float, ...]
    clip: float | None

    def __call__(self, x: Value) -> Value:
        if self.clip is not None:
            x = apply("min", apply("max", x, -self.clip), self.clip)
        return self.unclipped(x)

    def unclipped(self, x: Value) -> Value:
        return _FUNCTIONS[self.name][0](x, *self.parameters)


def read_activations(
    call: Call, defaults: Sequence[str], directions: int
) -> list[tuple[GateActivation, ...]]:
    """Takes the node's activation attributes, and returns the functions of each direction.

    `defaults` names one direction's functions, for a node that lists none.
    """
    count = len(defaults)
    names = [name.lower() for name in call.strings("activations")] or list(defaults) * directions
    # RNN's own default lists two, whatever the direction.
    if len(names) != count * directions and (count, len(names)) != (1, 2):
        raise SkeletonError(f"activations must list {count * directions} functions, not {len(names)}")
    clip = call.number("clip", float("inf"))
    if not clip > 0:
        raise SkeletonError(f"clip must be positive, not {clip}")
    # Each function consumes the next alpha and the next beta, if it takes them.
    supplies = iter(call.numbers("activation_alpha")), iter(call.numbers("activation_beta"))
    found = []
    for name in names:
        if name not in _FUNCTIONS:
            raise SkeletonError(f"activation {name!r:.60} is not supported, only {', '.join(_FUNCTIONS)}")
        wanted = [
            next(supply, default) for supply, default in zip(supplies, _FUNCTIONS[name][1], strict=False)
        ]
        parameters = tuple(parameter for parameter in wanted if parameter is not None)
        if len(parameters) < len(wanted):
            raise SkeletonError(f"activation {name} needs activation_alpha and activation_beta")
        found.append(GateActivation(name, parameters, None if clip == float("inf") else clip))
    return [tuple(found[first : first + count]) for first in range(0, count * directions, count)]
