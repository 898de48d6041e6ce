"""Spares typer the conversion of values that need none: defaults, text and paths.

Recent releases of typer load pydantic for their first conversion, which would add a quarter to the time of a
cached `grt run`. All other values, and every refusal, are still left to typer.
"""

import inspect
import os
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints


def take_plain_values(command: Any, context: Any) -> None:
    """Has the parameters of a command or a group, which is about to parse, take plain values as they are."""
    types = get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    for parameter in command.get_params(context):
        if hasattr(parameter, "get_runtime_param"):  # Only the releases that use pydantic have this.
            parameter.process_value = partial(_process, parameter, types.get(parameter.name))


def _process(parameter: Any, declared: object, context: Any, value: Any) -> object:
    if declared in (Path, Path | None) and isinstance(value, str) and not _is_unreadable(value):
        value = Path(value)
    elif not _is_plain(parameter, declared, value):
        return type(parameter).process_value(parameter, context, value)
    return parameter.callback(context, parameter, value) if parameter.callback else value


def _is_plain(parameter: Any, declared: object, value: object) -> bool:
    if value is None:
        return not parameter.required
    if declared in (list[str], list[str] | None):
        return isinstance(value, list) and bool(value)
    if declared in (str, str | None):
        return isinstance(value, str)
    return value is parameter.default and type(value) is declared


def _is_unreadable(path: str) -> bool:
    return os.access(path, os.F_OK) and not os.access(path, os.R_OK)
