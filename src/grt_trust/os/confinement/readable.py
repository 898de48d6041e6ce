"""Lists what a confined process must still read: Python, its packages, and the system's libraries.

Any other folder on `sys.path` (PYTHONPATH, an editable install, the working folder) may be full of the user's
files, so only the named packages inside it become readable.
"""

import contextlib
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

_LOADER_CACHE = "/etc/ld.so.cache"
_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/gnu/store"),
    _LOADER_CACHE,
    *("/proc/cpuinfo", "/sys/devices/system/cpu"),  # BLAS picks its kernels and its threads by these
    *("/etc/ssl/openssl.cnf", "/etc/pki/tls/openssl.cnf"),
    *("/etc/crypto-policies", "/usr/share/crypto-policies"),
    *("/dev/null", "/dev/urandom"),
)


class _PinnedFinder:
    """An import finder for packages whose parent folders can no longer be listed."""

    def __init__(self, specs: Iterable[ModuleSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._specs.get(name)


def pin_imports(names: Iterable[str]) -> list[ModuleSpec]:
    """Limits imports to these packages, where they are now, and the standard library.

    Returns the specs of those that were found.
    """
    specs = [spec for spec in map(find_spec, names) if spec]
    sys.meta_path.insert(0, _PinnedFinder(specs))
    installation = tuple(f"{folder}/" for folder in _installation_folders())
    # Libraries try to import optional packages, which would then run without having been measured.
    standard = (entry for entry in sys.path if not re.search(r"/(site|dist)-packages(/|\Z)", entry))
    sys.path[:] = [entry for entry in standard if f"{entry}/".startswith(installation)]
    return specs


def readable_paths(packages: Iterable[ModuleSpec]) -> set[str]:
    """Returns the files and whole folders to keep readable. Some may not exist."""
    code = {*_installation_folders(), *(path for spec in packages for path in _files_of(spec))}
    bytecode = {sys.pycache_prefix + path for path in code} if sys.pycache_prefix else set()
    return {*code, *bytecode, *_SYSTEM, *_loader_folders(), *_libraries_on_the_loaders_path()}


def _installation_folders() -> list[str]:
    prefixes = (sys.base_prefix, sys.base_exec_prefix, sys.prefix)
    libraries = [f"{prefix}/{name}" for prefix in prefixes for name in ("lib", sys.platlibdir)]
    own_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [str(Path(os.__file__).parent), *libraries, *site.getsitepackages(), *own_site]


def _files_of(spec: ModuleSpec) -> Iterator[str]:
    if archive := getattr(spec.loader, "archive", None):
        yield archive
    elif spec.origin and spec.submodule_search_locations is None:
        yield spec.origin
    elif spec.origin:
        # Some installers link each file to a cache. Wheels keep their own libraries beside the package.
        for folder in (Path(spec.origin).parent, Path(spec.origin).resolve().parent):
            yield from (str(folder), f"{folder}.libs")


def _loader_folders() -> set[str]:
    """Returns the folders in which the administrator has told the dynamic loader to look."""
    try:
        strings = Path(_LOADER_CACHE).read_bytes().split(b"\0/")[1:]
    except OSError:
        return set()
    paths = (string.partition(b"\0")[0].rpartition(b"/") for string in strings)
    folders = {folder for folder, _, name in paths if folder and b".so" in name}
    return {f"/{os.fsdecode(folder)}" for folder in folders}


def _libraries_on_the_loaders_path() -> Iterator[str]:
    """Yields each library on LD_LIBRARY_PATH, and not its folders, which often include the working one."""
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (entry.name.endswith(".so") or ".so." in entry.name) and entry.is_file():
                    yield entry.path
