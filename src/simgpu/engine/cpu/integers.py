"""Plans the exact product of matrices of bytes for the cpu engine."""

from collections.abc import Sequence

from gpuspec.shaders import IntegerProduct, Shape
from simgpu.engine.cpu.abi import MainOpPlan
from simgpu.engine.cpu.address_spans import AddressSpan, UnsupportedInC


def describe(main_op: IntegerProduct, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    raise UnsupportedInC
