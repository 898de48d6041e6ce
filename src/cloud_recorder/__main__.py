"""The local recorder that grt starts when no `--server` is given: `python -m cloud_recorder HOME SOCKET_FD`.

It serves on the listening socket that it inherits. It prints an empty line when it is ready, or else the
reason why it cannot start, and runs until its stdin closes.
"""

import asyncio
import logging
import os
import socket
import sys
from pathlib import Path

from msgspec.structs import replace

from cloud_recorder.server.daemon import running
from cloud_recorder.server.settings import MAX_GPU_MEMORY_MIB, READER, RecorderSettings
from gpustack.toolchain import ToolchainError
from grt_trust.errors import Malformed, Refused

_VARIABLES = [READER.prefix + name for name in ("KERNEL_SOURCE", "DRIVER_PLUGIN", "HISTORY")]


def _settings() -> RecorderSettings:
    """Returns the settings. Only those that say what to offer come from the environment."""
    offered = READER.gather(None, {name: os.environ.get(name, "") for name in _VARIABLES}, {})
    # Its only user may emulate a very slow link, and needs neither a rate limit nor a quota.
    return replace(
        offered,
        warm_workers=1,
        per_device=16,
        per_device_minute=10**6,
        handshake_seconds=3600,
        idle_seconds=3600,
        recording_seconds=86_400,
        gpu_memory_mib=MAX_GPU_MEMORY_MIB,
    )


async def _serve(home: Path, listener: socket.socket) -> None:
    parent_exited = asyncio.Event()
    asyncio.get_running_loop().add_reader(0, parent_exited.set)
    async with running(home, listener, _settings()):
        os.write(1, b"\n")
        await parent_exited.wait()
        asyncio.get_running_loop().remove_reader(0)


if __name__ == "__main__":
    logging.disable()
    try:
        asyncio.run(_serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))))
    except (ToolchainError, Malformed, Refused) as error:
        print(error, flush=True)
    except BrokenPipeError:
        pass  # the parent has exited already
    os._exit(0)  # the parent waits for this, and Python's own clean-up is slow
