"""Hashes of the code that a TEE or a recorder runs. It loads no cryptography, and none of that code."""

import hashlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

Party = Literal["device", "recorder"]

BOOT_PACKAGES = ("grt_trust",)
PACKAGES: dict[Party, tuple[str, ...]] = {
    "device": ("client_tee", "gpushim", "gpuspec", "replayer", "simgpu"),
    "recorder": ("cloud_recorder", "drivershim", "gpushim", "gpuspec", "gpustack", "replayer"),
}

_SUFFIXES = (".py", ".c", ".h")


class CodeHashes(NamedTuple):
    """SHA-512 of the boot layer, and of what that starts."""

    party: Party
    boot: bytes
    main: bytes

    @property
    def measurement(self) -> str:
        """One name for both layers, as policies and update certificates give it."""
        return hashlib.sha256(self.party.encode() + b"\0" + self.boot + self.main).hexdigest()


def measure(party: Party, library: bytes = b"") -> CodeHashes:
    """`library` is the machine code that the party will load, if any."""
    main = hashlib.sha512(hash_packages(PACKAGES[party]) + library).digest()
    return CodeHashes(party, hash_packages(BOOT_PACKAGES), main)


def hash_packages(names: Iterable[str]) -> bytes:
    digest = hashlib.sha512()
    for name in names:
        spec = find_spec(name)
        if not (spec and spec.origin):
            raise ModuleNotFoundError(f"grt's package {name} is missing")
        folder = Path(spec.origin).parent
        for path in sorted(folder.rglob("*")):
            if path.suffix in _SUFFIXES and not path.name.startswith("."):  # editors leave such files
                digest.update(bytes(path.relative_to(folder.parent)) + b"\0")
                digest.update(hashlib.sha512(path.read_bytes()).digest())
    return digest.digest()
