"""Reads the activation functions that an RNN, GRU or LSTM node names in its attributes, for `recurrent`."""

from collections.abc import Mapping, Sequence

from gpuspec.shaders import GateFunction
from gpustack.compiler.call import Call
from gpustack.skeleton import SkeletonError

# The defaults of the alpha and beta that each function takes. None means that there is no default.
_FUNCTIONS: Mapping[str, tuple[float | None, ...]] = {
    "relu": (),
    "tanh": (),
    "sigmoid": (),
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (None, None),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
    "softsign": (),
    "softplus": (),
}


def read_activations(call: Call, defaults: Sequence[str], directions: int) -> list[tuple[GateFunction, ...]]:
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
        wanted = [next(supply, default) for supply, default in zip(supplies, _FUNCTIONS[name], strict=False)]
        parameters = tuple(parameter for parameter in wanted if parameter is not None)
        if len(parameters) < len(wanted):
            raise SkeletonError(f"activation {name} needs activation_alpha and activation_beta")
        found.append(GateFunction(name, parameters, None if clip == float("inf") else clip))
    return [tuple(found[first : first + count]) for first in range(0, count * directions, count)]
