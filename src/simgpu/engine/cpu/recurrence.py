"""Plans a recurrent layer for the cpu engine."""

from collections.abc import Sequence

from gpuspec.shaders import Recurrence, Shape
from simgpu.engine.cpu.abi import MainOpPlan
from simgpu.engine.cpu.address_spans import AddressSpan, UnsupportedInC


def describe(main_op: Recurrence, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    raise UnsupportedInC
