"""Outputs that become inputs of the next run, and stay in the TEE meanwhile."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from client_tee.protocol.commands import IoMap
from gpuspec.shaders import Shape
from grt.errors import GpuError, InputError
from grt.model import Model, Split
from grt.model.inputs import conform_ports
from grt.tee.client import Tee, io_map
from grt.tensors.arrays import Array, as_array, listing, shape_text


class State:
    """`feedback` maps outputs to inputs. State is never lost silently: a run after its loss is refused."""

    def __init__(self, model: Model, feedback: Mapping[str, str]) -> None:
        self.feedback = dict(feedback)
        self.inputs = set(feedback.values())
        self.initial: dict[str, Array] = {}
        self._live: Split | None = None
        for names, ports, noun in ((feedback, model.outputs, "output"), (self.inputs, model.inputs, "input")):
            if unknown := set(names) - (known := {port.name for port in ports}):
                raise InputError(
                    f"the model has no {noun} {listing(unknown)}; it has {listing(sorted(known))}"
                )
        if len(self.inputs) < len(feedback):
            raise InputError("two outputs cannot become the same input; name each input once")

    def reset(self, values: Mapping[str, ArrayLike]) -> None:
        if unknown := values.keys() - self.inputs:
            raise InputError(f"{listing(unknown)} is not among the inputs that this session keeps as state")
        self.initial = {name: as_array(name, value).copy() for name, value in values.items()}
        self._live = None

    def io_maps(self, split: Split) -> list[IoMap]:
        inputs, outputs = ({port.name: port for port in ports} for ports in (split.inputs, split.outputs))
        for source, target in self.feedback.items():
            if target not in inputs:
                raise InputError(f"input {target!r} is pinned, so it cannot be state; choose one")
            given, taken = (
                f"{it.dtype} {shape_text(it.shape or ())}" for it in (outputs[source], inputs[target])
            )
            if given != taken:
                way_out = "export the model with a state of fixed size"
                raise InputError(
                    f"output {source!r} is {given}, and cannot become {target!r}, {taken}; {way_out}"
                )
        visible = [name for name in outputs if name not in self.feedback]
        return [io_map(split, [name for name in inputs if name not in self.inputs], visible, self.feedback)]

    def require_intact(self, split: Split, tee: Tee) -> None:
        if self._live and tee.loaded is not self._live:
            raise GpuError(
                "the session's state was lost with its TEE's model; call reset_state, and start again"
            )
        if self._live and split is not self._live:
            raise InputError(
                "the inputs' shapes have changed, which would lose the state; call reset_state first"
            )

    def start(self, split: Split, tee: Tee) -> None:
        """Unless it is under way already."""
        if self.inputs and not self._live:
            ports = [port for port in split.inputs if port.name in self.inputs]
            zeros = {port.name: np.zeros(cast(Shape, port.shape), port.dtype) for port in ports}
            tee.put_state(conform_ports(zeros | self.initial, ports))
            self._live = split
