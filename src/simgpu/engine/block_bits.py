"""Takes quantised blocks apart, in operators that numpy's arrays and PyTorch's tensors both have.

`gpuspec.weight_blocks` defines the layouts. `data` holds bytes, as [rows, blocks, bytes of a block].
"""

from collections.abc import Callable
from typing import Any

from gpuspec.weight_blocks import FORMATS, GROUP, FormatName

HALF_GROUP = GROUP // 2  # the fewest weights that share a scale

Bytes = Any  # an array or a tensor of uint8


def codes_of(name: FormatName, data: Bytes, fields: Callable[[Bytes, int, int], Bytes]) -> Bytes:
    """Returns the code of each weight, as [rows, blocks, weights of a block].

    `fields(data, bits, length)` cuts each `length` bytes into fields of `bits`, the lowest of all first.
    """
    match name:
        case "q2":
            return fields(data, 2, 8)
        case "q4":
            return fields(data, 4, 16)
        case "q5":
            return fields(data[..., 4:], 4, 16) | (fields(data[..., :4], 1, 4) << 4)
        case "q8":
            return data
        case "q4k":
            return fields(data[..., 12:], 4, 32)
        case "q5k":
            return fields(data[..., 44:], 4, 32) | (fields(data[..., 12:44], 1, 32) << 4)
        case "q6k":
            return fields(data[..., :128], 4, 64) | (fields(data[..., 128:192], 2, 32) << 4)


def multipliers_of(data: Bytes, concatenate: Callable[..., Bytes]) -> list[Bytes]:
    """Returns the multipliers of q4k's or q5k's scales and minimums, as [rows, blocks, half groups, 1].

    Those of the first four groups are the low six bits of bytes 0 to 3, and of bytes 4 to 7. The others have
    their low bits in the halves of bytes 8 to 11, and their high bits in what the first four leave.
    """
    rows, blocks, _ = data.shape
    halves = FORMATS["q4k"].weights // HALF_GROUP
    rest = data[..., 8:12]
    multipliers = []
    for first, low in ((data[..., :4], rest & 15), (data[..., 4:8], rest >> 4)):
        by_group = concatenate([first & 63, low | ((first >> 6) << 4)], -1)[..., None]
        multipliers.append(concatenate([by_group, by_group], -1).reshape(rows, blocks, halves, 1))
    return multipliers
