"""The files in a home from which a device or a recorder boots, and how a home's files are read.

All names are relative to the home. `grt_trust.identity_store` names the home's other files, and writes
them all. This module loads no cryptography.
"""

from pathlib import Path

from grt_trust.errors import Malformed

OWN_ROOT = "root.pem"  # the certificate of the authority that certified the home's device and recorder
FUSED_SECRET = "hardware/secret"  # stands for the secret that a real device has in its fuses
DEVICE_CERTIFICATE = "device/device.pem"
RECORDER_SECRET = "recorder/secret"
RECORDER_CERTIFICATE = "recorder/recorder.pem"
ENDORSED_ONLY = "hardware/endorsed-only"  # a fuse: once this file exists, the device boots only endorsed code

MAX_REVOCATIONS_SIZE = 1 << 20

_MAX_FILE_SIZE = 64 << 10


def revocations(authority: str) -> str:
    """Returns the name of an authority's newest list. Its folder stands for storage that has no way back."""
    return f"hardware/revocations/{authority}.json"


def damaged(folder: Path, cause: str) -> Malformed:
    """Returns the error to raise for a damaged identity."""
    return Malformed(
        f"the identity in {folder} is damaged: {cause}; "
        "restore it from a copy, or set GRT_HOME to a new folder"
    )


def read(folder: Path, name: str, limit: int = _MAX_FILE_SIZE) -> bytes:
    """Returns a file of the home. Raises Malformed if it is missing, unreadable or above `limit` bytes."""
    try:
        with (folder / name).open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError as error:
        raise damaged(folder, f"{name} is missing") from error
    except OSError as error:
        raise Malformed(
            f"cannot read {folder / name}: {error.strerror}; repair it, or set GRT_HOME to a new folder"
        ) from error
    if len(data) > limit:
        raise damaged(folder, f"{name} is too large")
    return data
