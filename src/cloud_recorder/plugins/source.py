"""Reads a plug-in's folder, and gives the table of drivers its source."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from cloud_recorder.plugins.manifest import FILE_NAME, PluginManifest, parse_manifest
from gpustack.driver.sources import driver_sources
from gpustack.kernel.machine import DeviceTree
from gpustack.kernel.sources import drm_files
from gpustack.outside_source import preprocess_copy
from gpustack.toolchain import ToolchainError

MAX_FILES = 2000
MAX_TOTAL_SIZE = 32 << 20

_EVERY_HEADER = "**/*.h"
_UAPI_HEADER = "grt/uapi.h"


class PluginSource(NamedTuple):
    """The contents of a plug-in's files. They are read once, so that what is measured is what is built."""

    folder: Path
    manifest: PluginManifest
    c_files: tuple[str, ...]
    files: Mapping[str, bytes]  # by relative path, with the manifest

    @classmethod
    def read(cls, folder: Path) -> "PluginSource":
        """Reads a plug-in, given its folder or its manifest. Raises ToolchainError."""
        files: dict[str, bytes] = {}
        try:
            if folder.name == FILE_NAME and folder.is_file():
                folder = folder.parent
            if not (folder / FILE_NAME).is_file():
                cause = f"it has no {FILE_NAME}" if folder.is_dir() else "it is not a folder"
                raise ValueError(f"{cause}; name the folder that holds the driver's {FILE_NAME}")
            _read_into(files, folder, [FILE_NAME])
            try:
                manifest = parse_manifest(files[FILE_NAME])
                c_files, others = _list_files(folder, manifest)
            except ValueError as error:
                raise ValueError(f"{FILE_NAME}: {error}") from None
            _read_into(files, folder, [*c_files, *others])
        except ValueError as error:
            raise ToolchainError(f"cannot use the plug-in {str(folder)!a}: {error}") from None
        except OSError as error:
            raise ToolchainError(
                f"cannot read the plug-in {str(folder)!a}: {error.strerror} ({error.filename!a:.200}); "
                "check the path and its permissions"
            ) from None
        return cls(folder, manifest, tuple(c_files), files)

    @property
    def digest(self) -> bytes:
        return hashlib.sha512(msgspec.msgpack.encode(["grt plug-in", sorted(self.files.items())])).digest()

    @property
    def device_trees(self) -> dict[str, DeviceTree]:
        return self.manifest.device_trees()

    @property
    def names_file(self) -> tuple[str, bytes] | None:
        name = self.manifest.names
        return None if name is None else (name, self.files[str(PurePosixPath(name))])

    def units(self) -> dict[str, str]:
        """Returns the preprocessed C of the driver and its glue, by file name. Raises ToolchainError."""
        manifest = self.manifest
        defines = {"KBUILD_MODNAME": f'"{manifest.name}"'} | manifest.defines
        # The date would make two builds of one measurement differ.
        flags = ["-Werror=date-time", *(f"-D{macro}={value}" for macro, value in defines.items())]
        units = preprocess_copy(
            {**self.files, _UAPI_HEADER: driver_sources()["uapi.h"].encode()},
            [*self.c_files, *(drm_files() if manifest.drm else ())],
            [*manifest.include_dirs, "."],
            flags,
        )
        for entry_point in ("init_module", "cleanup_module"):
            if not any(re.search(rf"\b{entry_point}\b", text) for text in units.values()):
                raise ToolchainError(f"no source defines {entry_point}, as module_platform_driver would")
        return units

    def refusal(self, cause: ToolchainError) -> ToolchainError:
        return ToolchainError(
            f"cannot build the plug-in {str(self.folder)!a} ({cause}); "
            f"correct the source, or what {FILE_NAME} lists"
        )


def _list_files(folder: Path, manifest: PluginManifest) -> tuple[list[str], list[str]]:
    """Returns the C files, and the other files that the build may read. Raises ValueError."""
    c_files = _expand(folder, "sources", manifest.sources)
    taken = {path.name for path in drm_files()} if manifest.drm else set()
    for path in map(PurePosixPath, c_files):
        if not re.fullmatch(r"\w[\w.+-]*\.c", path.name, re.ASCII):
            raise ValueError(
                f"the source {str(path)!a} is not named like a C file; rename it, or leave it out"
            )
        if path.name in taken:  # The rewriter knows a file by its name alone.
            raise ValueError(f"two of the build's files are called {path.name}; rename {str(path)!a}")
        taken.add(path.name)
    for name in manifest.include_dirs:
        if not (folder / name).is_dir():
            raise ValueError(f"`include_dirs` names {name!a}, which is not a folder; correct the path")
    if manifest.headers is None:
        others = _matches(folder, _EVERY_HEADER)
    else:
        others = _expand(folder, "headers", manifest.headers)
    if manifest.names is not None:
        if not (folder / manifest.names).is_file():
            raise ValueError(f"`names` names {manifest.names!a}, which is not a file; correct the path")
        others.append(str(PurePosixPath(manifest.names)))
    return c_files, others


def _expand(folder: Path, key: str, patterns: Iterable[str]) -> list[str]:
    """Returns the files that the patterns match, each once. Raises ValueError if one matches none."""
    found: dict[str, None] = {}
    for pattern in patterns:
        if not (matches := _matches(folder, pattern)):
            raise ValueError(f"`{key}` names {pattern!a:.100}, and there is no such file; correct the path")
        found |= dict.fromkeys(matches)
    return list(found)


def _matches(folder: Path, pattern: str) -> list[str]:
    """Returns the relative paths of the matching files. Hidden ones, which editors leave, never match."""
    if not PurePosixPath(pattern).parts:
        return []
    paths = (path.relative_to(folder) for path in folder.glob(pattern) if path.is_file())
    return sorted(str(path) for path in paths if not any(part.startswith(".") for part in path.parts))


def _read_into(files: dict[str, bytes], folder: Path, names: Iterable[str]) -> None:
    """Adds the files that have not been read yet. Raises ValueError at a limit, and OSError."""
    room = MAX_TOTAL_SIZE - sum(map(len, files.values()))
    for name in names:
        if name not in files:
            if not name.isprintable():
                raise ValueError(f"the file name {name!a} is not text; rename the file")
            with (folder / name).open("rb") as file:
                files[name] = file.read(room + 1)
            room -= len(files[name])
        if room < 0 or len(files) > MAX_FILES:
            raise ValueError(
                f"it is above the limit of {MAX_FILES:,} files or {MAX_TOTAL_SIZE >> 20} MiB; "
                "list only what the build needs in `sources` and `headers`"
            )
