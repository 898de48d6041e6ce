"""The recorder's settings, and how they are read from a TOML file, the environment and `grt serve`'s flags.

A flag overrides the environment, which overrides the file.
"""

import os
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
MAX_PATHS = 64
MAX_GPU_MEMORY_MIB = 1 << 20

_DAY = 86_400
_Paths = tuple[Annotated[str, Meta(pattern=r"\A[^\0]+\Z")], ...]


def _range(least: float, most: float, text: str) -> Meta:
    return Meta(ge=least, le=most, description=text)


def _paths(text: str) -> Meta:
    return Meta(max_length=MAX_PATHS, description=text)


class RecorderSettings(msgspec.Struct, frozen=True):
    """Everything that an operator can set. Each field's annotation holds its range and its help text."""

    host: Annotated[str, Meta(min_length=1, description="The address to listen on")] = "127.0.0.1"
    port: Annotated[int, _range(0, 65535, "The port to listen on; 0 picks a free one")] = 8470
    workers: Annotated[int, _range(1, 1024, "Most recordings that run at once")] = 16
    warm_workers: Annotated[int, _range(0, 1024, "Workers to keep ready")] = 2
    queue: Annotated[int, _range(0, 10_000, "Most devices that may wait for a worker")] = 64
    queue_seconds: Annotated[float, _range(0.1, 600, "Longest wait for a worker")] = 30
    per_device: Annotated[int, _range(1, 10_000, "Most recordings of one device, running or waiting")] = 8
    per_device_minute: Annotated[int, _range(1, 10**6, "Most recordings of one device in a minute")] = 600
    handshakes: Annotated[
        int, _range(1, 10_000, "Most connections with no request yet, or already answered; the oldest is cut")
    ] = 256
    handshake_seconds: Annotated[float, _range(0.1, _DAY, "Time to connect and send a whole request")] = 60
    idle_seconds: Annotated[float, _range(3, _DAY, "Longest silence from a device")] = 60
    worker_seconds: Annotated[float, _range(2, _DAY, "Longest silence from a worker")] = 60
    recording_seconds: Annotated[float, _range(0.1, _DAY, "Time limit of one recording")] = 3600
    cpu_seconds: Annotated[int, _range(1, _DAY, "CPU time limit of one recording")] = 1800
    memory_mib: Annotated[int, _range(64, 1 << 20, "Memory for each of a recording's two processes")] = 6144
    message_kib: Annotated[int, _range(1, 64 << 10, "Largest message from a device")] = 16 << 10
    skeleton_kib: Annotated[int, _range(1, 8 << 10, "Largest skeleton of a model")] = 8 << 10
    nodes: Annotated[int, _range(1, 50_000, "Most nodes in a skeleton")] = 50_000
    gpu_memory_mib: Annotated[int, _range(1, MAX_GPU_MEMORY_MIB, "Most GPU memory for a model's tensors")] = (
        64 << 10
    )
    drain_seconds: Annotated[float, _range(0, _DAY, "How long recordings may go on after SIGTERM")] = 60
    kernel_source: Annotated[str, Meta(pattern=r"\A[^\0]*\Z", description=describe_kernel_source())] = ""
    driver_plugin: Annotated[_Paths, _paths("Folders with a driver.toml, whose drivers are offered too")] = ()
    history: Annotated[
        _Paths, _paths("Files from `grt history export`, which speed up first recordings")
    ] = ()


FIELDS = {field.name: field for field in msgspec.structs.fields(RecorderSettings)}


def description(name: str) -> str:
    """Returns a setting's help text."""
    return str(_meta(name).description)


def is_list(name: str) -> bool:
    """Returns whether a setting holds any number of paths."""
    return isinstance(FIELDS[name].default, tuple)


def gather(
    file: tuple[str, bytes] | None, environment: Mapping[str, str], flags: Mapping[str, object]
) -> RecorderSettings:
    """Returns the settings from all three sources. `file` is the file's name and its contents.

    Raises Malformed, and names the source of the bad value.
    """
    given: list[tuple[str, str, object]] = []  # (source, setting, value), and a later one wins
    if file:
        given += [(f"{key} in {file[0]}", key, value) for key, value in _parse_file(*file).items()]
    for variable, text in environment.items():
        if variable.startswith(PREFIX) and variable != FILE_VARIABLE and text.strip():
            given.append((variable, variable.removeprefix(PREFIX).lower(), _UntypedText(text.strip())))
    for name, value in flags.items():
        given.append(
            (f"--{name.replace('_', '-')}", name, _UntypedText(value) if isinstance(value, str) else value)
        )
    return RecorderSettings(**{name: _validate(source, name, value) for source, name, value in given})


class _UntypedText(str):
    """The value of a flag or a variable. Unlike a string in TOML, it may spell a number or a list."""


def _parse_file(name: str, data: bytes) -> dict[str, Any]:
    try:
        table = tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{name} is not TOML ({str(error)[:200]}); correct it") from None
    written = table.pop("format", FORMAT)
    if written != FORMAT or written is True:  # in Python, True == 1
        raise Malformed(f"{name} has format {written!a:.40}, not {FORMAT}; correct it, or upgrade grt")
    return table


def _validate(source: str, name: str, value: object) -> Any:
    """Returns `value` as the type of the setting `name`, or raises Malformed."""
    shown = ascii(source)[1:-1][:300]
    if name not in FIELDS:
        raise Malformed(f"there is no setting {shown}; `grt serve --help` lists them")
    if is_list(name) and isinstance(value, str):  # A variable separates its paths as $PATH does.
        value = [*filter(None, value.split(os.pathsep))] if isinstance(value, _UntypedText) else [value]
    elif isinstance(value, _UntypedText):
        is_numeric = _meta(name).ge is not None
        value = _parse_number(value) if is_numeric else str(value)
    try:
        return msgspec.convert(value, FIELDS[name].type)
    except (msgspec.ValidationError, UnicodeError):
        raise Malformed(f"{shown} must be {_describe_valid(name)}, not {value!a:.60}") from None


def _parse_number(text: str) -> int | float | str:
    """Returns the number that `text` spells, or else the text."""
    if not re.fullmatch(r"\d{1,12}(\.\d{1,12})?", text, re.ASCII):
        return str(text)
    return float(text) if "." in text else int(text)


def _describe_valid(name: str) -> str:
    meta = _meta(name)
    if is_list(name):
        return f"a list of up to {MAX_PATHS} paths"
    if meta.ge is None:
        return "an address" if name == "host" else "a folder's path"
    kind = "an integer" if FIELDS[name].type.__origin__ is int else "a number"
    return f"{kind} from {meta.ge} to {meta.le}"


def _meta(name: str) -> Meta:
    meta: Meta = FIELDS[name].type.__metadata__[0]
    return meta
