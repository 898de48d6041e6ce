"""`grt serve`, the command that runs a recorder. It has one flag for each field of `RecorderSettings`."""

from cloud_recorder.server.settings import READER
from grt.cli.listening import open_listener
from grt.cli.output import emit
from grt.cli.server_settings import Config, Flag, offer_as_flags, read_settings
from grt.errors import InputError, as_user_errors
from grt.home.folder import Home


def serve(config: Config = None, **flags: Flag) -> None:
    """Run the recorder. It needs a C compiler, and no GPU.

    An option like --queue-seconds is also GRT_SERVE_QUEUE_SECONDS, and queue_seconds in the file.
    """
    import asyncio

    from cloud_recorder.server.daemon import running
    from cloud_recorder.server.logs import json_lines
    from cloud_recorder.server.signals import serve_until_signal
    from gpustack.toolchain import ToolchainError

    chosen = read_settings(READER, config, flags)
    home = Home.locate()
    home.ensure()
    listener, address = open_listener(chosen.host, chosen.port, "ws")
    try:
        with listener, as_user_errors(), json_lines(2):
            server = running(home.folder, listener, chosen)
            asyncio.run(serve_until_signal(server, lambda: emit(f"listening on {address}")))
    except ToolchainError as error:
        raise InputError(str(error)) from None


offer_as_flags(serve, READER, host="H", kernel_source="DIR", driver_plugin="DIR...", history="FILE...")
