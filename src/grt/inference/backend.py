"""Declares what `grt.Session` needs of the place where its model runs, and the results that both give."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from numpy.typing import ArrayLike

from grt.tensors.arrays import Array


class Layer(NamedTuple):
    """A layer that has run. A layer is one submission of jobs to the GPU."""

    number: int  # counted from 0
    label: str  # the operators that it computes
    seconds: float


class LayerRun(NamedTuple):
    """The result of `Session.run_layers`."""

    layers: list[Layer]  # those that ran in this call
    outputs: list[Array] | None  # None until the last layer has run


class Timings(NamedTuple):
    """The times of a session's last load and last run, as `grt run --json` reports them.

    For a hosted model, the load is connecting and attesting, and a run includes the link and any queue.
    """

    load_seconds: float  # loading the weights, and verifying the recording if it was given as `recording`
    run_seconds: float  # from the inputs going in to the outputs coming out
    kernel_seconds: float  # the part of the run that was spent in the engine, or 0 for a hosted model
    engine: str  # "cpu", "numpy" or "cuda"


class Backend(Protocol):
    """A model in a TEE: this device's own, or a host's. Use it from one thread at a time."""

    output_names: Sequence[str]  # without those that are state
    timings: Timings | None  # None until something has run

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Array]: ...

    def reset_state(self, values: Mapping[str, ArrayLike]) -> None: ...

    def close(self) -> None: ...
