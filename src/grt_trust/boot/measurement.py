"""Measures the code that a device's TEE or a recorder runs, by hashing its source files.

The code has two layers. The boot layer is `grt_trust.boot` and the two files that it imports. The main
layer is every other source file of the party's packages, the rest of `grt_trust` included. This module
loads no cryptography library, and imports none of the code that it measures.
"""

import hashlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

Party = Literal["device", "recorder"]

PACKAGES: dict[Party, tuple[str, ...]] = {
    "device": ("grt_trust", "client_tee", "gpushim", "gpuspec", "replayer", "simgpu"),
    "recorder": ("grt_trust", "cloud_recorder", "drivershim", "gpushim", "gpuspec", "gpustack", "replayer"),
}

_BOOT_LAYER = (b"grt_trust/boot/", b"grt_trust/__init__.py", b"grt_trust/errors.py")  # prefixes of names
_SUFFIXES = (".py", ".c", ".h")


class CodeHashes(NamedTuple):
    """The SHA-512 hashes of a party's boot layer and of its main layer."""

    party: Party
    boot: bytes
    main: bytes

    @property
    def measurement(self) -> str:
        """The one hash, in hex, by which policies and update certificates name both layers."""
        return hashlib.sha256(self.party.encode() + b"\0" + self.boot + self.main).hexdigest()


def measure(party: Party, library: bytes = b"") -> CodeHashes:
    """Hashes the party's installed code. `library` is the machine code that it will load, if any."""
    files = _source_files(PACKAGES[party])
    boot = {name: path for name, path in files.items() if name.startswith(_BOOT_LAYER)}
    main = {name: path for name, path in files.items() if name not in boot}
    return CodeHashes(party, _hash_files(boot), hashlib.sha512(_hash_files(main) + library).digest())


def hash_packages(names: Iterable[str]) -> bytes:
    """Returns one SHA-512 hash of the names and contents of the packages' source files."""
    return _hash_files(_source_files(names))


def _source_files(packages: Iterable[str]) -> dict[bytes, Path]:
    """Maps names like b"replayer/verify.py" to their files, in the order in which they are hashed."""
    files = {}
    for package in packages:
        spec = find_spec(package)
        if not (spec and spec.origin):
            raise ModuleNotFoundError(f"grt's package {package} is missing")
        folder = Path(spec.origin).parent
        for path in sorted(folder.rglob("*")):
            if path.suffix in _SUFFIXES and not path.name.startswith("."):  # editors leave hidden files
                files[bytes(path.relative_to(folder.parent))] = path
    return files


def _hash_files(files: dict[bytes, Path]) -> bytes:
    digest = hashlib.sha512()
    for name, path in files.items():
        digest.update(name + b"\0" + hashlib.sha512(path.read_bytes()).digest())
    return digest.digest()
