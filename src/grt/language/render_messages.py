"""Defines what a chat template's owner and its renderer say to each other.

Each message is its size (4) and then MessagePack. One process answers one request, and ends.
"""

import struct
from typing import Literal

import msgspec

SIZE = struct.Struct("<I")
READY = b"\0"  # on the renderer's standard error, once the process that had the last request has ended
OUT_OF_TIME = 3  # the renderer's exit status after a template has used up its CPU time


class Compile(msgspec.Struct, tag=True, array_like=True):
    template: str


class Render(msgspec.Struct, tag=True, array_like=True):
    code: bytes  # what `Compile` gave, which only a confined process ever loads
    special_tokens: dict[str, str]
    messages: list[dict[str, str]]
    now: str  # in ISO 8601, since confinement may hide the time zone's file


class RendererReply(msgspec.Struct, array_like=True):
    outcome: Literal["done", "refused", "failed"]
    data: bytes  # the code, or else in UTF-8 the text or the reason


def framed(message: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return SIZE.pack(len(data)) + data
