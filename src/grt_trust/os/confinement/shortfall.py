"""What a process can still do when a mechanism of confinement is not active."""

from collections.abc import Collection

_WITHOUT = {
    "not-dumpable": "other processes of its user can read its memory",
    "no-new-privileges": "it can gain privileges",
    "landlock": "it can read its user's files, the home's keys included",
    "seccomp": "it can open sockets and run programs",
}


def shortfall(active: Collection[str]) -> str:
    """Continues a sentence such as "the TEE ". It is empty if nothing is missing."""
    missing = {name: result for name, result in _WITHOUT.items() if name not in active}
    return f"runs without {', '.join(missing)}, so {'; '.join(missing.values())}" if missing else ""
