"""Plans the choice of tokens for `kernels/sample.c`."""

from collections.abc import Sequence
from ctypes import c_int64, c_void_p

from simgpu.engine.cpu.abi import CStructure, int64_fields
from simgpu.engine.cpu.address_spans import AddressSpan, require, require_at_most

_MAX_WORDS = 1 << 24  # Scratch grows with it, and a float counts up to it.


class CSample(CStructure):
    """The choice of a token for each row of logits."""

    _fields_ = (
        *((name, c_void_p) for name in ("logits", "settings", "draws", "tokens")),
        *((name, c_int64 * 2) for name in ("logit_steps", "setting_steps", "draw_steps")),
        *int64_fields("token_step rows words"),
    )


def describe(operands: Sequence[AddressSpan], output: AddressSpan) -> CSample:
    spans = (*operands, output)
    require([span.dtype for span in spans] == ["float32", "float32", "int64", "int64"])
    require(len(operands[0].shape) == 2)
    rows, words = operands[0].shape
    require([span.shape for span in spans[1:]] == [(rows, 4), (rows, 2), (rows,)])
    require_at_most(words, _MAX_WORDS)
    addresses = [span.address for span in spans]
    return CSample(*addresses, *(span.strides for span in operands), output.strides[0], rows, words)
