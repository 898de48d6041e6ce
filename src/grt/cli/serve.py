"""`grt serve`, the command that runs a recorder. It has one flag for each field of `RecorderSettings`."""

import inspect
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cloud_recorder.server import settings
from cloud_recorder.server.settings import FIELDS, RecorderSettings
from grt.cli.listening import open_listener
from grt.cli.output import emit
from grt.errors import InputError, as_user_errors
from grt.files import read_file
from grt.home.folder import Home

_Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of the options below.")]
_METAVARS = {"host": "H", "kernel_source": "DIR", "driver_plugin": "DIR...", "history": "FILE..."}


def serve(config: _Config = None, **flags: str | list[str] | None) -> None:
    """Run the recorder. It needs a C compiler, and no GPU.

    An option like --queue-seconds is also GRT_SERVE_QUEUE_SECONDS, and queue_seconds in the file.
    """
    import asyncio

    from cloud_recorder.server.logs import json_lines
    from cloud_recorder.server.signals import serve_until_signal
    from gpustack.toolchain import ToolchainError

    chosen = _read_settings(config, {name: value for name, value in flags.items() if value is not None})
    home = Home.locate()
    home.ensure()
    listener, address = open_listener(chosen.host, chosen.port, "ws")
    try:
        with listener, as_user_errors(), json_lines(2):
            asyncio.run(
                serve_until_signal(home.folder, listener, chosen, lambda: emit(f"listening on {address}"))
            )
    except ToolchainError as error:
        raise InputError(str(error)) from None


def _read_settings(config: Path | None, flags: dict[str, str | list[str]]) -> RecorderSettings:
    path = config or os.environ.get(settings.FILE_VARIABLE)
    file = (str(path), read_file(path, settings.MAX_FILE_SIZE, "settings file")) if path else None
    with as_user_errors():
        return settings.gather(file, os.environ, flags)


def _offer_settings_as_flags() -> None:
    """Gives `serve` a parameter for each setting, since typer makes flags from a function's signature.

    The flags are all text, so that one parser checks them and the environment alike.
    """
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("config", kind, default=None, annotation=_Config)]
    for name, field in FIELDS.items():
        text = f"{settings.description(name)}."
        if field.default not in ("", ()):
            text += f" [default: {field.default}]"
        option = Option(f"--{name.replace('_', '-')}", metavar=_METAVARS.get(name, "N"), help=text)
        value: Any = list[str] if settings.is_list(name) else str
        parameters.append(
            inspect.Parameter(name, kind, default=None, annotation=Annotated[value | None, option])
        )
    serve.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(serve)["__signature__"] = inspect.Signature(parameters)


_offer_settings_as_flags()
