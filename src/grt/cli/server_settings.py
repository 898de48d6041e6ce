"""Gives a server's command a flag for each of its settings, and reads them from all their sources."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cloud_recorder.server.settings_reader import MAX_FILE_SIZE, Settings, SettingsReader
from grt.errors import as_user_errors
from grt.files import read_file

Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of the options below.")]
Flag = str | list[str] | None


def read_settings(
    reader: SettingsReader[Settings], config: Path | None, flags: Mapping[str, Flag]
) -> Settings:
    path = config or os.environ.get(reader.file_variable)
    file = (str(path), read_file(path, MAX_FILE_SIZE, "settings file")) if path else None
    with as_user_errors():
        return reader.gather(
            file, os.environ, {name: value for name, value in flags.items() if value is not None}
        )


def offer_as_flags(command: Callable[..., None], reader: SettingsReader[Any], **metavars: str) -> None:
    """Puts a parameter for each setting in place of `**flags`, since typer makes flags from the signature.

    The flags are all text, so that one parser checks them and the environment alike.
    """
    *parameters, _ = inspect.signature(command).parameters.values()
    for name, field in reader.fields.items():
        text = f"{reader.description(name)}."
        if field.default not in ("", ()):
            text += f" [default: {field.default}]"
        option = Option(f"--{name.replace('_', '-')}", metavar=metavars.get(name, "N"), help=text)
        value: Any = list[str] if reader.is_list(name) else str
        annotation = Annotated[value | None, option]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(command)["__signature__"] = inspect.Signature(parameters)
