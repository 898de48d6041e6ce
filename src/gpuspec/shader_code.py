"""Encodes a shader as the code that the GPU fetches from memory, and decodes that.

A shader with a size table is stored in version 2, with the formulas of its sizes. Every other shader keeps
the bytes of version 1.
"""

import msgspec

from gpuspec.shaders import Shader, UpdateTable
from gpuspec.size_formulas import Formulas, put_back, take_out
from gpuspec.size_table import FIRST_SIZE, MAX_CELLS
from gpuspec.sizes import Cell

MAGIC = b"SHD\x01"
MAGIC_WITH_TABLE = b"SHD\x02"
MAX_SIZE = 1 << 16
_FIELDS_IN_VERSION_1 = 7

_decoder = msgspec.msgpack.Decoder(Shader)
_decoder_with_table = msgspec.msgpack.Decoder(tuple[Shader, Formulas])


def encode(shader: Shader) -> bytes:
    if shader.table is None:
        return MAGIC + msgspec.msgpack.encode(msgspec.structs.astuple(shader)[:_FIELDS_IN_VERSION_1])
    return MAGIC_WITH_TABLE + msgspec.msgpack.encode(take_out(shader))


def decode(code: bytes) -> Shader:
    """Returns the shader that `code` encodes. Raises ValueError if it is not one."""
    body = code[len(MAGIC) :]
    if code.startswith(MAGIC):
        shader = _decoder.decode(body)
    elif code.startswith(MAGIC_WITH_TABLE):
        shader = put_back(*_decoder_with_table.decode(body), _any_cell)
    else:
        raise ValueError("not a shader")
    uses_table = bool(shader.when) or isinstance(shader.main_op, UpdateTable)
    if (shader.table is None) != code.startswith(MAGIC) or (uses_table and shader.table is None):
        raise ValueError("a shader has a size table in version 2, and only then")
    return shader


def _any_cell(number: int) -> Cell:
    """Returns a cell with no range, since an engine must be safe whatever the table holds."""
    if not FIRST_SIZE <= number < MAX_CELLS:
        raise KeyError(number)
    return Cell(number)
