"""`grt serve`."""

import inspect
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from cloud_recorder.server import settings
from cloud_recorder.server.settings import FIELDS, RecorderSettings
from grt.cli.output import emit
from grt.errors import InputError, as_user_errors
from grt.files import read_file
from grt.home.folder import Home

_Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of the options below.")]


def serve(config: _Config = None, **flags: str | None) -> None:
    """Run the recorder. It needs a C compiler, and no GPU.

    An option like --queue-seconds is also GRT_SERVE_QUEUE_SECONDS, and queue_seconds in the file.
    """
    import asyncio

    from cloud_recorder.server.daemon import listen
    from cloud_recorder.server.logs import json_lines
    from cloud_recorder.server.signals import serve_until_signal
    from gpustack.toolchain import ToolchainError

    chosen = _settings(config, {name: value for name, value in flags.items() if value is not None})
    host, home = chosen.host, Home.locate()
    home.ensure()
    try:
        listener = listen(host, chosen.port)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot listen on {host!r}, port {chosen.port}: {cause}; change --host or --port"
        ) from None
    bound, port = listener.getsockname()[:2]
    host = bound if ":" in host else host  # `::` becomes 0.0.0.0 on a machine without IPv6.
    address = f"ws://{f'[{host}]' if ':' in host else host}:{port}"
    try:
        with listener, as_user_errors(), json_lines(2):
            asyncio.run(
                serve_until_signal(home.folder, listener, chosen, lambda: emit(f"listening on {address}"))
            )
    except ToolchainError as error:
        raise InputError(str(error)) from None


def _settings(config: Path | None, flags: dict[str, str]) -> RecorderSettings:
    path = config or os.environ.get(settings.FILE_VARIABLE)
    file = (str(path), read_file(path, settings.MAX_FILE_SIZE, "settings file")) if path else None
    with as_user_errors():
        return settings.gather(file, os.environ, flags)


def _offer_settings_as_flags() -> None:
    """typer reads a function's signature. The flags are text, so that one parser judges every source."""
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("config", kind, default=None, annotation=_Config)]
    for name, field in FIELDS.items():
        text = f"{settings.description(name)}." + f" [default: {field.default}]" * (field.default != "")
        metavar = {"host": "H", "kernel_source": "DIR"}.get(name, "N")
        option = Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
        parameters.append(
            inspect.Parameter(name, kind, default=None, annotation=Annotated[str | None, option])
        )
    serve.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(serve)["__signature__"] = inspect.Signature(parameters)


_offer_settings_as_flags()
