"""The cuda engine's arithmetic on integers and booleans.

PyTorch follows C, which leaves overflow, division by zero and over-long shifts undefined. These functions
give the numpy engine's results in those cases too. `values` says how unsigned types are held.
"""

import torch
from torch import Tensor

from gpuspec.shaders import ITEM_SIZES, IntegerProduct, Shape
from simgpu.engine.cuda.values import (
    SIGN,
    CudaValue,
    band_length,
    cast,
    from_ordered,
    halved,
    ordered,
    require,
    wrapped,
)

_WRAPPING = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "neg": torch.neg,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
}
_EXTREMA = {"max": torch.maximum, "fmax": torch.maximum, "min": torch.minimum}
_LIMB_BITS = 16
_LIMB_MASK = (1 << _LIMB_BITS) - 1
_EXACT_DEPTH = 1 << 20  # a double holds a sum of this many products of limbs


def apply(op: str, *args: CudaValue) -> CudaValue:
    """Returns the result of an elementwise operation. The arguments must all have the same dtype."""
    first = args[0]
    dtype = first.dtype
    tensors = [arg.tensor for arg in args]
    if op in _EXTREMA:
        return from_ordered(_EXTREMA[op](*map(ordered, args)), dtype)
    if op in ("floor", "ceil", "round", "abs"):
        return CudaValue(first.tensor.abs(), dtype) if op == "abs" and dtype.startswith("int") else first
    if op in ("div", "mod", "fmod"):
        return wrapped(_divide(op, dtype, *tensors), dtype)
    if op in ("shift_left", "shift_right"):
        return wrapped(_shift(op, dtype, *tensors), dtype)
    return wrapped(_WRAPPING[op](*tensors), dtype)


def power(base: CudaValue, exponent: CudaValue) -> CudaValue:
    """Returns base ** exponent, wrapped to the base's dtype. A negative power is 0 unless the base is ±1."""
    number = base.tensor.long()
    count = cast(apply("abs", exponent), base.dtype).tensor.long()
    # Modulo 2^64, the powers of an odd number repeat within 2^62, and those of an even one have vanished.
    count = torch.where(count < 0, (count & ~SIGN) | (1 << 62), count)
    result = torch.pow(number, count)
    if exponent.dtype.startswith("int"):
        result = result.masked_fill((exponent.tensor < 0) & (apply("abs", base).tensor != 1), 0)
    return wrapped(result, base.dtype)


def matrix_product(a: Tensor, b: Tensor, dtype: str) -> CudaValue:
    """Returns the exact product of integer matrices, wrapped to `dtype`.

    A card multiplies only matrices of floats. So the integers are cut into limbs of 16 bits, whose products a
    double holds exactly.
    """
    shifts = range(0, 8 * ITEM_SIZES[dtype], _LIMB_BITS)

    def limbs(tensor: Tensor) -> list[Tensor]:
        return [((tensor.long() >> shift) & _LIMB_MASK).double() for shift in shifts]

    total = torch.zeros((), dtype=torch.int64, device=a.device)
    for left, right in zip(a.split(_EXACT_DEPTH, -1), b.split(_EXACT_DEPTH, -2), strict=True):
        rights = limbs(right)
        for place, limb in enumerate(limbs(left)):
            for shift, other in zip(shifts[place:], rights, strict=False):
                total = total + ((limb @ other).long() << shift)
    return wrapped(total, dtype)


def byte_product(main_op: IntegerProduct, *operands: CudaValue, shape: Shape) -> CudaValue:
    """Multiplies matrices of bytes in double precision, which is exact, a band of columns at a time."""
    require(all(operand.dtype in ("int8", "uint8") for operand in operands))
    a, b, a_zero, b_zero = (operand.tensor for operand in operands)
    depth, columns = a.shape[-1], shape[-1]
    if main_op.packed:
        b = b.permute(1, 3, 0, 2).flatten(2).flatten(0, 1)[:depth, :columns]
    require(a.ndim >= 2 and b.shape[-2:] == (depth, columns))
    rows, step = a.double() - a_zero, band_length(b[..., :1].numel())
    bands = zip(b.split(step, -1), b_zero.expand(*b_zero.shape[:-1], columns).split(step, -1), strict=True)
    return wrapped(torch.cat([(rows @ (band.double() - zero)).long() for band, zero in bands], -1), "int32")


def _divide(op: str, dtype: str, a: Tensor, b: Tensor) -> Tensor:
    """Returns the quotient for "div", or the remainder for "mod" and "fmod". A divisor of 0 gives 0."""
    a, b = a.long(), b.long()
    if dtype == "uint64":
        quotient = _unsigned_quotient(a, b.masked_fill(b == 0, 1))
        return (quotient if op == "div" else a - quotient * b).masked_fill(b == 0, 0)
    special = (b == 0) | (b == -1)  # a processor may trap on either
    divisor = b.masked_fill(special, 1)
    if op == "div":
        return torch.where(special, a * b, torch.div(a, divisor, rounding_mode="trunc"))
    return torch.remainder(a, divisor) if op == "mod" else torch.fmod(a, divisor)


def _unsigned_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Divides uint64s. Half of `a` fits a signed division, whose doubled result is at most one short."""
    estimate = (torch.div(halved(a), b.clamp(min=1), rounding_mode="trunc") * 2).masked_fill(b < 0, 0)
    return estimate + (((a - estimate * b) ^ SIGN) >= (b ^ SIGN))


def _shift(op: str, dtype: str, a: Tensor, count: Tensor) -> Tensor:
    a, count = a.long(), count.long()
    shifts_all_out = (count < 0) | (count >= 8 * ITEM_SIZES[dtype])
    count = count.masked_fill(shifts_all_out, 63)
    if op == "shift_left":
        return (a << count).masked_fill(shifts_all_out, 0)
    if dtype == "uint64":
        return torch.where(count == 0, a, halved(a) >> (count - 1).clamp(min=0)).masked_fill(
            shifts_all_out, 0
        )
    return a >> count
