"""Makes a home's provisioning record, which gives the replayer in C its identity, policy and keys."""

import contextlib
import io
import os
from pathlib import Path

from client_tee.protocol.provisioning import provisioning_record
from grt import engine_build
from grt.errors import as_user_errors
from grt.files import whole_file
from grt.home.folder import Home
from grt.measuring.installation import tee_measurement
from grt_trust.boot.dice import BootMode
from grt_trust.boot.measurement import measure
from grt_trust.identity import DeviceIdentity
from simgpu.engine.config import EngineConfig


def provision(home: Path, engine: EngineConfig, debug: bool = False) -> tuple[DeviceIdentity, bytes]:
    """Boots the home's device for the secure world, and returns it and its record. Raises `grt.Error`."""
    with as_user_errors():
        mode = BootMode.DEBUG if debug else BootMode.NORMAL
        code = measure("device", engine.code())
        identity = DeviceIdentity.load(home, code, engine.name, mode=mode, platform="optee")
        return identity, provisioning_record(identity)


def write_record(home: Home, engine: str | None, output: Path) -> DeviceIdentity:
    """Writes the record to a file that only its owner can read, and returns the device that it is for."""
    home.ensure()
    config = engine_build.choose(engine)
    home.endorse_if_development(tee_measurement(config.code()))
    identity, record = provision(home.folder, config)
    with whole_file(output) as file:
        with contextlib.suppress(io.UnsupportedOperation):  # A pipe or a device keeps its own permissions.
            os.fchmod(file.fileno(), 0o600)
        file.write(record)
    return identity
