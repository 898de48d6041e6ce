"""Reads update certificates from text, in whatever encoding an editor or a shell has saved them.

An update certificate is the JSON form of an `Endorsement`: an authority's signed list of the code that it
vouches for. A home keeps one for each measurement, and a leaf certificate carries a copy.
"""

import re
from pathlib import Path

import msgspec
from cryptography import x509

from grt_trust import identity_store
from grt_trust.boot import identity_files
from grt_trust.boot.endorsement import VERSION, Endorsement
from grt_trust.errors import Malformed
from grt_trust.os.text import decode_text


def parse_endorsement(data: bytes) -> Endorsement:
    """Decodes an update certificate without checking its signature. Raises ValueError."""
    endorsement = msgspec.json.decode(decode_text(data), type=Endorsement)
    if endorsement.version > VERSION:
        raise ValueError("it is from a later release of grt")
    return endorsement


def endorsement_in_leaf(data: bytes, measurement: str, root: x509.Certificate) -> Endorsement | None:
    """Returns the update certificate in `data`, if `root` endorses the measurement in it.

    It comes from a leaf certificate, into which release 0.1 copied the file as it was saved. Dropping all but
    visible ASCII undoes any encoding and layout, so a verifier needs no decoder of text and no JSON parser.
    """
    reduced = re.sub(rb"[^!-~]|\\", b"", data).replace(b"grtupdatecertificate", b"grt update certificate")
    try:
        endorsement = parse_endorsement(reduced)
    except ValueError:
        return None
    is_canonical = sorted(reduced) == sorted(endorsement.encode())  # but for the order of its keys
    is_valid = (
        is_canonical and endorsement == endorsement.for_peers() and endorsement.covers(measurement, root)
    )
    return endorsement if is_valid else None


def installed_endorsement(folder: Path, measurement: str, root: x509.Certificate) -> Endorsement | None:
    """Returns the home's endorsement of the measurement by `root`, or None if it has no valid one."""
    try:
        data = identity_files.read(folder, identity_store.update_certificate(measurement))
        endorsement = parse_endorsement(data)
    except (Malformed, ValueError):
        return None
    return endorsement if endorsement.covers(measurement, root) else None
