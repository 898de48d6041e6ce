"""Measures the code that a device's TEE or a recorder runs.

The code has two layers. The boot layer is `grt_trust.boot` and the two files that it imports. The main
layer is a list of parts: every other source file of the party's packages, the engine's library, the
interpreter and the libraries. This module needs only the standard library, and imports no other library
that it measures.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from grt_trust.boot import measured_files
from grt_trust.boot.file_digests import hash_file, hash_listing, hash_sets
from grt_trust.errors import Malformed

Party = Literal["device", "recorder"]

# This changes with the way of measuring, so that `grt measure` refuses a wheel that it would get wrong.
SCHEME = 2
PACKAGES: dict[Party, tuple[str, ...]] = {
    "device": ("grt_trust", "client_tee", "gpushim", "gpuspec", "replayer", "simgpu"),
    "recorder": ("grt_trust", "cloud_recorder", "drivershim", "gpushim", "gpuspec", "gpustack", "replayer"),
}
RELEASE_FILE = "grt_trust/release.py"

_BOOT_LAYER = ("grt_trust/boot/", "grt_trust/__init__.py", "grt_trust/errors.py")  # prefixes of names
_LOADED_PART = {"device": "engine", "recorder": "drivers"}


class Part(NamedTuple):
    """One piece of the measured code."""

    name: str
    version: str  # It is empty if the part has none.
    digest: str  # a SHA-256, in hex

    @classmethod
    def of(cls, name: str, version: str, content: bytes) -> "Part":
        """`content` is the part's bytes, or the `hash_listing` of its files."""
        return cls(name, version, hashlib.sha256(content).hexdigest())


class CodeHashes(NamedTuple):
    """The SHA-512 hashes of a party's boot layer and of its main layer, and the parts of the latter."""

    party: Party
    boot: bytes
    main: bytes
    parts: tuple[Part, ...] = ()

    @property
    def measurement(self) -> str:
        """The one hash, in hex, by which policies and update certificates name both layers."""
        return hashlib.sha256(self.party.encode() + b"\0" + self.boot + self.main).hexdigest()

    @property
    def proved_parts(self) -> tuple[Part, ...]:
        """The boot layer and then `parts`, or nothing unless those hash to the main layer."""
        return (Part.of("boot", "", self.boot), *self.parts) if _hash_parts(self.parts) == self.main else ()


def measure(party: Party, library: bytes = b"", runtime: Iterable[Part] | None = None) -> CodeHashes:
    """Hashes the party's installed code. `library` is the machine code that it will load, if any.

    `runtime` is by default this process's `runtime_parts`.
    """
    try:
        files = measured_files.source_files(PACKAGES[party])
        source = {name: hash_file(path) for name, path in files.items()}
        release = Path(files[RELEASE_FILE]).read_bytes()
        return combine(party, source, release, library, runtime_parts(party) if runtime is None else runtime)
    except OSError as error:
        raise Malformed(
            f"cannot measure {error.filename}: {error.strerror}; make it readable, or install it again"
        ) from None


def runtime_parts(party: Party) -> list[Part]:
    """Returns the parts that are not grt's: this interpreter, and the party's libraries."""
    components = [*measured_files.interpreter(), *measured_files.libraries(party)]
    digests = hash_sets([component.files for component in components])
    return [
        Part.of(each.name, each.version, digest) for each, digest in zip(components, digests, strict=True)
    ]


def combine(
    party: Party, source: Mapping[str, bytes], release: bytes, library: bytes, runtime: Iterable[Part]
) -> CodeHashes:
    """Returns the hashes, given the SHA-512 of each of the party's source files and `RELEASE_FILE` itself."""
    boot = {name: digest for name, digest in source.items() if name.startswith(_BOOT_LAYER)}
    rest = {name: digest for name, digest in source.items() if name not in boot}
    version = re.search(rb'^VERSION = "([0-9.]{1,64})"', release, re.MULTILINE)
    parts = (
        Part.of("grt", version[1].decode() if version else "", hash_listing(rest)),
        *([Part.of(_LOADED_PART[party], "", library)] if library else []),
        *sorted(runtime),
    )
    return CodeHashes(party, hash_listing(boot), _hash_parts(parts), parts)


def hash_packages(names: Iterable[str]) -> bytes:
    """Returns one SHA-512 hash of the names and contents of the packages' source files."""
    return hash_listing({name: hash_file(path) for name, path in measured_files.source_files(names).items()})


def _hash_parts(parts: Iterable[Part]) -> bytes:
    return hashlib.sha512("".join(f"{' '.join(part)}\n" for part in parts).encode()).digest()
