"""Writes the update of a training step: clipping by norm, and SGD, Adam or AdamW, all as in PyTorch."""

from collections.abc import Mapping, Sequence

from grt.training.autodiff.symbols import Symbol, concat

_ADAM = ("grt.momentum", "grt.variance")
MOMENTS = {"sgd": ("grt.momentum",), "adam": _ADAM, "adamw": _ADAM}  # the names of each optimiser's state

_ROW = 4096  # of the terms that are summed first, which keeps a long sum precise and lets cores share it


def clipped(gradient: Symbol, most: Symbol) -> Symbol:
    """Returns the gradient, scaled down if its norm is above `most`."""
    whole = gradient.count // _ROW * _ROW
    parts = [(range(whole), _ROW), (range(whole, gradient.count), gradient.count - whole)]
    rows = [gradient.select({0: part}).reshape(len(part) // width, width) for part, width in parts if part]
    norm = concat([(row * row).sum([1]) for row in rows]).sum([0]).reshape(1).op("Sqrt") + 1e-6
    return gradient * (norm > most).where(most / norm, 1)


def updated(
    optimiser: str,
    weights: Symbol,
    gradient: Symbol,
    moments: Sequence[Symbol],
    settings: Mapping[str, Symbol],
) -> list[Symbol]:
    """Returns the new weights, followed by the new moments."""
    if optimiser == "adamw":
        weights *= 1 - settings["rate"] * settings["weight_decay"]
    else:
        gradient += weights * settings["weight_decay"]
    beta1, beta2 = settings["momentum"], settings["beta2"]
    if optimiser == "sgd":
        velocity = moments[0] * beta1 + gradient
        return [weights - velocity * settings["rate"], velocity]
    mean = moments[0] * beta1 + gradient * (1 - beta1)
    variance = moments[1] * beta2 + gradient * gradient * (1 - beta2)
    scale = (variance * settings["correction2"]).op("Sqrt") + settings["epsilon"]
    return [weights - mean * (settings["correction1"] * settings["rate"]) / scale, mean, variance]
