"""Advances a sealed job in the TEE by one event, for both inference and training."""

import warnings
from io import BufferedIOBase

from client_tee.protocol.commands import Step, Stepped
from grt.tee.client import LEFT_TO_NUMPY
from grt.tee.connection import TeeConnection

_WEIGHT_CHUNK = 4 << 20  # This much is still in the processor's cache when the TEE takes it.


def advance(tee: TeeConnection, size: int) -> Stepped:
    """Tells the job that the window holds `size` bytes of what it asked for, and lets it go on."""
    stepped = tee.invoke(Step(size), Stepped)
    if stepped.fallbacks:
        warnings.warn(
            f"{LEFT_TO_NUMPY}: {stepped.fallbacks} of the sealed job's", RuntimeWarning, stacklevel=1
        )
    return stepped


def put_weights(tee: TeeConnection, weights: BufferedIOBase) -> int:
    """Copies the next of the encrypted weights into the window, and returns their size, for `advance`."""
    return weights.readinto1(tee.window[:_WEIGHT_CHUNK])
