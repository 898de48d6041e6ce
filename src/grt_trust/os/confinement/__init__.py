"""Sandboxes the TEE and the recorder's workers: a process permanently gives up what its work does not need.

A mechanism is reported as active only after something that it forbids has been tried and has failed. One that
the kernel lacks is left out, and the process goes on. The mechanisms limit what the process can do; only
`not-dumpable` also protects it from other processes, and none holds against root.
"""

import contextlib
import os
import resource
import sys
from collections.abc import Iterable
from pathlib import Path

from grt_trust.boot.measured_files import LIBRARIES, modules_of
from grt_trust.boot.measurement import PACKAGES
from grt_trust.os.confinement import landlock, seccomp
from grt_trust.os.confinement.linux import prctl, refuses_to_open
from grt_trust.os.confinement.readable import pin_imports, readable_paths

MECHANISMS = ("not-dumpable", "no-new-privileges", "landlock", "seccomp")

_LIBRARIES = tuple(module for library in LIBRARIES["device"] for module in modules_of(library))

_GET_DUMPABLE, _SET_DUMPABLE, _SET_NO_NEW_PRIVS, _GET_NO_NEW_PRIVS = 3, 4, 38, 39


def confine_tee(home: Path | None = None) -> tuple[str, ...]:
    """Confines this process as a TEE, and returns the names of those MECHANISMS that are active.

    Call it once the secrets in `home` are read, and before any thread starts (numpy starts some). Without
    `home`, the environment says where the home is.
    """
    return _confine(PACKAGES["device"], home, forks=False)


def confine_worker(home: Path | None = None) -> tuple[str, ...]:
    """Confines this process like `confine_tee`, but lets it fork, talk to its forks and end them."""
    return _confine(PACKAGES["recorder"], home, forks=True)


def confine_fork() -> None:
    """Takes from a confined worker's fork the rights to fork, to signal others and to change its limits."""
    seccomp.restrict(forks=False)


def _confine(packages: Iterable[str], home: Path | None, forks: bool) -> tuple[str, ...]:
    private = (home or _default_home(), os.path.expanduser("~"))  # noqa: PTH111 (Path.home can raise)
    readable = readable_paths(pin_imports((*packages, *_LIBRARIES)))
    sys.dont_write_bytecode = True
    active = (
        _stop_dumps(),
        _stop_new_privileges(),
        landlock.restrict(readable, private),
        seccomp.restrict(forks),
    )
    return tuple(name for name, is_active in zip(MECHANISMS, active, strict=True) if is_active)


def _default_home() -> str:
    data = os.environ.get("XDG_DATA_HOME", "").strip() or "~/.local/share"
    return os.path.expanduser(os.environ.get("GRT_HOME") or f"{data}/grt")  # noqa: PTH111


def _stop_dumps() -> bool:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        prctl(_SET_DUMPABLE, 0)
        # The process's own entries in /proc now belong to root, so only root can still open them.
        return prctl(_GET_DUMPABLE) == 0 and (os.geteuid() == 0 or refuses_to_open("/proc/self/mem"))
    return False


def _stop_new_privileges() -> bool:
    with contextlib.suppress(OSError):
        prctl(_SET_NO_NEW_PRIVS, 1)
        return prctl(_GET_NO_NEW_PRIVS) == 1
    return False
