"""Words the warning about what a process can still do when it is not fully confined."""

from collections.abc import Collection

_WITHOUT = {
    "not-dumpable": "other processes of its user can read its memory",
    "no-new-privileges": "it can gain privileges",
    "landlock": "it can read its user's files, the home's keys included",
    "seccomp": "it can open sockets and run programs",
}


def shortfall(active: Collection[str]) -> str:
    """Describes the mechanisms that are not in `active`, or returns "" if none is missing.

    The text continues a sentence such as "the TEE ".
    """
    missing = {name: result for name, result in _WITHOUT.items() if name not in active}
    if not missing:
        return ""
    return f"runs without {', '.join(missing)}, so {'; '.join(missing.values())}"
