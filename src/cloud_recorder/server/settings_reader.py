"""Reads a server's settings from a TOML file, the environment and its command's flags.

A flag overrides the environment, which overrides the file. The settings are the fields of a struct, and each
one's annotation holds its range and its help text. For text, its `title` says what a valid value is.
"""

import os
import re
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta

from grt_trust.errors import Malformed
from grt_trust.os.text import decode_text

FORMAT = 1
MAX_FILE_SIZE = 64 << 10
MAX_PATHS = 64
DAY = 86_400

Settings = TypeVar("Settings", bound=msgspec.Struct)


def between(least: float, most: float, description: str) -> Meta:
    return Meta(ge=least, le=most, description=description)


def text(valid: str, description: str) -> Meta:
    return Meta(min_length=1, title=valid, description=description)


def paths(description: str) -> Meta:
    return Meta(max_length=MAX_PATHS, title=f"a list of up to {MAX_PATHS} paths", description=description)


Paths = tuple[Annotated[str, Meta(pattern=r"\A[^\0]+\Z")], ...]
Address = Annotated[str, text("an address", "The address to listen on")]
Port = Annotated[int, between(0, 65535, "The port to listen on; 0 picks a free one")]


class SettingsReader(Generic[Settings]):
    """The reader of one command's settings. Those of `grt serve` have variables that start GRT_SERVE_."""

    def __init__(self, kind: type[Settings], command: str) -> None:
        self.fields = {field.name: field for field in msgspec.structs.fields(kind)}
        self.prefix = f"GRT_{command.upper()}_"
        self.file_variable = f"{self.prefix}CONFIG"
        self._kind = kind
        self._command = command

    def description(self, name: str) -> str:
        """Returns a setting's help text."""
        return str(self._meta(name).description)

    def is_list(self, name: str) -> bool:
        """Returns whether a setting holds any number of paths."""
        return isinstance(self.fields[name].default, tuple)

    def gather(
        self, file: tuple[str, bytes] | None, environment: Mapping[str, str], flags: Mapping[str, object]
    ) -> Settings:
        """Returns the settings from all three sources. `file` is the file's name and its contents.

        Raises Malformed, and names the source of the bad value.
        """
        given: list[tuple[str, str, object]] = []  # (source, setting, value), and a later one wins
        if file:
            given += [(f"{key} in {file[0]}", key, value) for key, value in _parse_file(*file).items()]
        for variable, spelt in environment.items():
            if variable.startswith(self.prefix) and variable != self.file_variable and spelt.strip():
                name = variable.removeprefix(self.prefix).lower()
                given.append((variable, name, _UntypedText(spelt.strip())))
        for name, value in flags.items():
            flag = f"--{name.replace('_', '-')}"
            given.append((flag, name, _UntypedText(value) if isinstance(value, str) else value))
        return self._kind(**{name: self._validate(source, name, value) for source, name, value in given})

    def _validate(self, source: str, name: str, value: object) -> Any:
        """Returns `value` as the type of the setting `name`, or raises Malformed."""
        shown = ascii(source)[1:-1][:300]
        if name not in self.fields:
            raise Malformed(f"there is no setting {shown}; `grt {self._command} --help` lists them")
        if self.is_list(name) and isinstance(value, str):  # A variable separates its paths as $PATH does.
            value = [*filter(None, value.split(os.pathsep))] if isinstance(value, _UntypedText) else [value]
        elif isinstance(value, _UntypedText):
            is_numeric = self._meta(name).ge is not None
            value = _parse_number(value) if is_numeric else str(value)
        try:
            return msgspec.convert(value, self.fields[name].type)
        except (msgspec.ValidationError, UnicodeError):
            raise Malformed(f"{shown} must be {self._describe_valid(name)}, not {value!a:.60}") from None

    def _describe_valid(self, name: str) -> str:
        meta = self._meta(name)
        kind = "an integer" if self.fields[name].type.__origin__ is int else "a number"
        return meta.title or f"{kind} from {meta.ge} to {meta.le}"

    def _meta(self, name: str) -> Meta:
        meta: Meta = self.fields[name].type.__metadata__[0]
        return meta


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


def _parse_number(spelt: str) -> int | float | str:
    """Returns the number that is spelt, or else the text."""
    if not re.fullmatch(r"\d{1,12}(\.\d{1,12})?", spelt, re.ASCII):
        return str(spelt)
    return float(spelt) if "." in spelt else int(spelt)
