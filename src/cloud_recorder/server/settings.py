"""What an operator can set. A flag overrides the environment, which overrides the file."""

import re
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from cloud_recorder.driver_table import describe_kernel_source
from grt_trust.errors import Malformed
from grt_trust.os.text import decode_text

FORMAT = 1
MAX_FILE_SIZE = 64 << 10
PREFIX = "GRT_SERVE_"
FILE_VARIABLE = f"{PREFIX}CONFIG"
KERNEL_SOURCE_VARIABLE = f"{PREFIX}KERNEL_SOURCE"

_DAY = 86_400


def _range(least: float, most: float, text: str) -> Meta:
    return Meta(ge=least, le=most, description=text)


class RecorderSettings(msgspec.Struct, frozen=True):
    host: Annotated[str, Meta(min_length=1, description="The address to listen on")] = "127.0.0.1"
    port: Annotated[int, _range(0, 65535, "0 picks a free port")] = 8470
    workers: Annotated[int, _range(1, 1024, "Recordings at once")] = 16
    warm_workers: Annotated[int, _range(0, 1024, "Workers kept ready")] = 2
    queue: Annotated[int, _range(0, 10_000, "Devices that may wait for a worker")] = 64
    queue_seconds: Annotated[float, _range(0.1, 600, "How long one may wait")] = 30
    per_device: Annotated[int, _range(1, 10_000, "One device's recordings, running or waiting")] = 8
    per_device_minute: Annotated[int, _range(1, 10**6, "One device's recordings in a minute")] = 600
    handshakes: Annotated[int, _range(1, 10_000, "Connections that have not asked yet; the oldest goes")] = (
        256
    )
    handshake_seconds: Annotated[float, _range(0.1, _DAY, "From connecting to the whole request")] = 60
    idle_seconds: Annotated[float, _range(3, _DAY, "Silence of a device")] = 60
    worker_seconds: Annotated[float, _range(2, _DAY, "Silence of a worker")] = 60
    recording_seconds: Annotated[float, _range(0.1, _DAY, "A whole recording")] = 3600
    cpu_seconds: Annotated[int, _range(1, _DAY, "A recording's CPU time")] = 1800
    memory_mib: Annotated[int, _range(64, 1 << 20, "Memory of each of a recording's two processes")] = 6144
    message_kib: Annotated[int, _range(1, 64 << 10, "One message from a device")] = 16 << 10
    skeleton_kib: Annotated[int, _range(1, 8 << 10, "A model's skeleton")] = 8 << 10
    nodes: Annotated[int, _range(1, 50_000, "Nodes in a skeleton")] = 50_000
    gpu_memory_mib: Annotated[int, _range(1, 3584, "A model's tensors on the GPU")] = 3584
    drain_seconds: Annotated[float, _range(0, _DAY, "How long recordings may go on after SIGTERM")] = 60
    kernel_source: Annotated[
        str,
        Meta(pattern=r"\A[^\0]*\Z", description=describe_kernel_source()),
    ] = ""


FIELDS = {field.name: field for field in msgspec.structs.fields(RecorderSettings)}


def description(name: str) -> str:
    return str(_meta(name).description)


def gather(
    file: tuple[str, bytes] | None, environment: Mapping[str, str], flags: Mapping[str, object]
) -> RecorderSettings:
    """`file` is a name and its contents. Raises Malformed, naming the source of a bad value."""
    given: list[tuple[str, str, object]] = []
    if file:
        given += [(f"{key} in {file[0]}", key, value) for key, value in _parse(*file).items()]
    for variable, text in environment.items():
        if variable.startswith(PREFIX) and variable != FILE_VARIABLE and text.strip():
            given.append((variable, variable.removeprefix(PREFIX).lower(), _Text(text.strip())))
    for name, value in flags.items():
        given.append((f"--{name.replace('_', '-')}", name, _Text(value)))
    return RecorderSettings(**{name: _checked(source, name, value) for source, name, value in given})


class _Text(str):
    """Unlike a string in TOML, it may spell a number."""


def _parse(name: str, data: bytes) -> dict[str, Any]:
    try:
        table = tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{name} is not TOML ({str(error)[:200]}); correct it") from None
    if (written := table.pop("format", FORMAT)) != FORMAT or written is True:
        raise Malformed(f"{name} has format {written!a:.40}, not {FORMAT}; correct it, or upgrade grt")
    return table


def _checked(source: str, name: str, value: object) -> Any:
    shown = ascii(source)[1:-1][:300]
    if name not in FIELDS:
        raise Malformed(f"there is no setting {shown}; `grt serve --help` lists them")
    meta = _meta(name)
    if isinstance(value, _Text):
        number = meta.ge is not None and re.fullmatch(r"\d{1,12}(\.\d{1,12})?", value, re.ASCII)
        value = str(value) if not number else float(value) if number[1] else int(value)
    try:
        return msgspec.convert(value, FIELDS[name].type)
    except (msgspec.ValidationError, UnicodeError):
        whole = "whole " * (FIELDS[name].type.__origin__ is int)
        text = "an address" if name == "host" else "a folder's path"
        wanted = text if meta.ge is None else f"a {whole}number from {meta.ge} to {meta.le}"
        raise Malformed(f"{shown} is {value!a:.60}; give {wanted}") from None


def _meta(name: str) -> Meta:
    meta: Meta = FIELDS[name].type.__metadata__[0]
    return meta
