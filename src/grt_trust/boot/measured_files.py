"""Finds the files of grt, of the interpreter and of the libraries that a party's measurement covers.

A file is measured under a name that does not depend on where it is installed. `grt measure` applies the same
rules to the members of a wheel. A change to them needs a new `measurement.SCHEME`.
"""

import _hashlib
import _ssl
import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

# The libraries that each party loads, by the names of their wheels.
_SHARED = ("cffi", "cryptography", "msgspec", "typing_extensions", "zstandard")
_AIOHTTP = ("aiohappyeyeballs", "aiohttp", "aiosignal", "attrs", "frozenlist", "idna", "multidict", "yarl")
LIBRARIES = {
    "device": (*_SHARED, "ml_dtypes", "numpy"),
    "recorder": (*_SHARED, *_AIOHTTP, "platformdirs", "prometheus_client", "propcache"),
}
_MODULES = {
    "attrs": ("attr", "attrs"),
    "cffi": ("_cffi_backend",),
}  # The others have the name of their wheel.

SOURCE = re.compile(r"[^.].*\.([ch]|pyc?|so)")  # Editors leave hidden files.
CODE = re.compile(r"[^.].*\.(pyc?|so(\.[0-9]+)*)")
NOT_IN_SOURCE = re.compile("__pycache__")
NOT_IN_LIBRARY = re.compile("__pycache__|tests")
# Distributions package these apart, or installers write their own paths into them.
_NOT_IN_STANDARD_LIBRARY = re.compile(
    r"__pycache__|(site|dist)-packages|config-.*|_sysconfigdata.*|tests?|_test.*|_gdbm\..*|_tkinter\..*"
    r"|distutils|ensurepip|idlelib|lib2to3|tkinter|turtledemo"
)
METADATA_FOLDER = re.compile(r"([\w.]+)-([\w.+!]{1,64})\.dist-info", re.ASCII)

Files = dict[str, str]  # the path of each file, by the name under which it is measured


class Component(NamedTuple):
    """The interpreter, its OpenSSL, or a library."""

    name: str
    version: str
    files: Files


def modules_of(library: str) -> tuple[str, ...]:
    """Returns the names of a library's top-level modules."""
    return _MODULES.get(library, (library,))


def source_files(packages: Iterable[str]) -> Files:
    """Returns the files of some of grt's packages, under names like "replayer/verify.py"."""
    files: Files = {}
    for package in packages:
        spec = find_spec(package)
        if not (spec and spec.origin):
            raise ModuleNotFoundError(f"grt's package {package} is missing")
        files.update(_walk(Path(spec.origin).parent, package, SOURCE, NOT_IN_SOURCE))
    return files


def interpreter() -> list[Component]:
    """Returns this Python with its standard library, and OpenSSL unless that is linked into Python."""
    python = {"python": os.path.realpath(sys.executable)}
    python |= _library_defining("Py_Initialize", None, "libpython")
    standard = Path(os.__file__).parent
    python.update(_walk(standard, "lib", CODE, _NOT_IN_STANDARD_LIBRARY))
    for entry in map(Path, sys.path):
        if entry.name == "lib-dynload" and entry.parent != standard and entry.is_dir():
            python.update(_walk(entry, "lib/lib-dynload", CODE, _NOT_IN_STANDARD_LIBRARY))
        elif entry.name == "python{}{}.zip".format(*sys.version_info) and entry.is_file():
            python["lib.zip"] = str(entry)
    openssl = _library_defining("SSL_new", getattr(_ssl, "__file__", None), "libssl")
    openssl |= _library_defining("EVP_sha512", getattr(_hashlib, "__file__", None), "libcrypto")
    components = [
        Component("python", "{}.{}.{}".format(*sys.version_info), python),
        Component("openssl", _ssl.OPENSSL_VERSION.split()[1], openssl),
    ]
    return [component for component in components if component.files]


def libraries(party: str) -> Iterator[Component]:
    """Yields those of the party's libraries that are installed, as this process would import them."""
    listings: dict[Path, list[str]] = {}
    for library in LIBRARIES[party]:
        files: Files = {}
        for spec in map(find_spec, modules_of(library)):
            if not (spec and spec.origin):
                continue
            origin = Path(getattr(spec.loader, "archive", spec.origin))
            if origin.stem == "__init__":
                site = origin.parent.parent
                files.update(_walk(origin.parent, spec.name, CODE, NOT_IN_LIBRARY))
            else:
                site = origin.parent
                files[origin.name] = str(origin)
        if files:
            if (bundled := site / f"{library}.libs").is_dir():
                files.update(_walk(bundled, bundled.name, CODE, NOT_IN_LIBRARY))
            if site not in listings:
                listings[site] = os.listdir(site)  # noqa: PTH208
            yield Component(library, _version(library, listings[site]), files)


def _version(library: str, neighbours: Iterable[str]) -> str:
    """Returns the version in the name of the library's metadata, or nothing unless there is just one."""
    found = (METADATA_FOLDER.fullmatch(name) for name in neighbours if name.lower().startswith(f"{library}-"))
    versions = [match[2] for match in found if match]
    return versions[0] if len(versions) == 1 else ""


def _walk(
    folder: Path | str, name: str, wanted: re.Pattern[str], left_out: re.Pattern[str]
) -> Iterator[tuple[str, str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if left_out.fullmatch(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{name}/{entry.name}", wanted, left_out)
            elif wanted.fullmatch(entry.name) and entry.is_file():
                yield f"{name}/{entry.name}", entry.path


def _library_defining(symbol: str, user: str | None, name: str) -> Files:
    """Returns the shared library `name`, if the module at `user`, or the executable, gets `symbol` from it.

    The loader is asked, since a process can hold several libraries of one name.
    """
    function = getattr(ctypes.CDLL(user), symbol, None)
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the path
    if function is not None:
        ctypes.CDLL(None).dladdr(function, info)
    path = os.fsdecode(info[0] or b"")
    return {name: path} if Path(path).name.startswith(name) else {}
