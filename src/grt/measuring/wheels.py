"""Reads wheels as an installer would lay them out, and neither unpacks nor runs anything in them."""

import hashlib
import io
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from grt.errors import InputError
from grt_trust.boot import measured_files
from grt_trust.boot.file_digests import hash_listing
from grt_trust.boot.measurement import Part

MAX_UNPACKED_SIZE = 1 << 30  # of all that is measured in one wheel. numpy has 60 MB.
MAX_TEXT_SIZE = 1 << 20
MAX_DIRECTORY_SIZE = 8 << 20  # of the archive's list of members. That is about 70,000 of them.

_INSTALLED_BESIDE_PACKAGES = re.compile(r"\A[^/]+\.data/(purelib|platlib)/")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, OSError)


class _Archive(io.FileIO):
    """A file that refuses to give much at once. zipfile takes its list of members in one read."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_DIRECTORY_SIZE:
            raise ValueError(f"its list of members is above the limit of {MAX_DIRECTORY_SIZE:,} bytes")
        return super().read(size)


class Wheel:
    """An open wheel. Its members have the names that they get in site-packages."""

    def __init__(self, path: Path, file: _Archive) -> None:
        self.path = path
        self._members: dict[str, zipfile.ZipInfo] = {}
        with self._reporting():
            self._archive = zipfile.ZipFile(file)
            for member in self._archive.infolist():
                if member.filename.endswith("/"):
                    continue
                name = _INSTALLED_BESIDE_PACKAGES.sub("", member.filename)
                # Installers differ in what they make of these.
                if name in self._members or {"", ".", ".."} & set(name.split("/")) or "\\" in name:
                    raise ValueError(f"the name {name[:80]!a} is repeated, or is not a plain path")
                self._members[name] = member
            folders = (name.removesuffix("/WHEEL") for name in self._members if name.endswith("/WHEEL"))
            found = [match for match in map(measured_files.METADATA_FOLDER.fullmatch, folders) if match]
            if len(found) != 1:
                raise ValueError(f"it has {len(found)} .dist-info folders, and a wheel has one")
        self._metadata, self.project, self.version = found[0][0], found[0][1].lower(), found[0][2]

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def read(self, name: str) -> bytes:
        with self._reporting():
            if name not in self._members:
                raise ValueError(f"it lacks {name}")
            (member,) = self._within(MAX_TEXT_SIZE, [name])
            with self._archive.open(member) as file:
                return file.read(MAX_TEXT_SIZE)

    def source_digests(self, packages: Iterable[str]) -> dict[str, bytes]:
        """Returns the SHA-512 of each measured file of these packages of grt."""
        packages = tuple(packages)
        with self._reporting():
            if missing := [package for package in packages if f"{package}/__init__.py" not in self]:
                raise ValueError(f"it lacks the package {missing[0]}")
            return self._digests(self._below(packages, measured_files.SOURCE, measured_files.NOT_IN_SOURCE))

    def library_part(self, extension_suffix: str) -> Part:
        """Returns the part that this library will be, once installed in a Python with such extensions."""
        self._require_fit(extension_suffix)
        modules = measured_files.modules_of(self.project)
        endings = (".py", ".so", ".abi3.so", extension_suffix)
        single = [module + ending for module in modules for ending in endings if module + ending in self]
        folders = (*modules, f"{self.project}.libs")
        with self._reporting():
            names = [*single, *self._below(folders, measured_files.CODE, measured_files.NOT_IN_LIBRARY)]
            if not names:
                raise ValueError(f"it lacks the module {modules[0]}")
            return Part.of(self.project, self.version, hash_listing(self._digests(names)))

    def _require_fit(self, extension_suffix: str) -> None:
        machine = os.uname().machine
        tags = self.read(f"{self._metadata}/WHEEL").decode(errors="replace")
        fits_machine = re.search(rf"^Tag: \S+-(any|\S*linux\S*_{re.escape(machine)})\s*$", tags, re.MULTILINE)
        extensions = [name for name in self if re.search(r"\.cpython-[^/]*\.so\Z", name)]
        if not fits_machine or not all(name.endswith(extension_suffix) for name in extensions):
            python = extension_suffix.strip(".").removesuffix(".so")
            raise InputError(
                f"{str(self.path)!a} is not built for {python}; give the wheel that the device installs, "
                "and name its Python with --python"
            )

    def _below(self, folders: Iterable[str], wanted: re.Pattern[str], left_out: re.Pattern[str]) -> list[str]:
        tops = tuple(f"{folder}/" for folder in folders)
        paths = (name.split("/") for name in self if name.startswith(tops))
        return [
            "/".join(path)
            for path in paths
            if wanted.fullmatch(path[-1]) and not any(map(left_out.fullmatch, path))
        ]

    def _digests(self, names: list[str]) -> dict[str, bytes]:
        digests = {}
        for name, member in zip(names, self._within(MAX_UNPACKED_SIZE, names), strict=True):
            with self._archive.open(member) as file:
                digests[name] = hashlib.file_digest(file, "sha512").digest()  # type: ignore[call-overload]
        return digests

    def _within(self, limit: int, names: Iterable[str]) -> list[zipfile.ZipInfo]:
        """Returns the members, if they unpack to at most `limit` bytes."""
        members = [self._members[name] for name in names]
        if sum(member.file_size for member in members) > limit:
            raise ValueError(f"it unpacks to more than the limit of {limit:,} bytes")
        # With other methods, zipfile does not stop at the size that a member declares.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("it is compressed with another method than deflate")
        return members

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise InputError(
                f"{str(self.path)!a} is not a usable wheel ({str(error)[:200] or 'it is cut short'}); "
                "download it again, or build one with `pip wheel`"
            ) from None


@contextmanager
def open_wheel(path: Path) -> Iterator[Wheel]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # An archive is read from its end, and these may have none.
            raise InputError(f"{str(path)!a} is a folder, a pipe or a device; name the .whl files themselves")
        file = _Archive(path)
    except OSError as error:
        raise InputError(f"cannot read the wheel {str(path)!a}: {error.strerror}; check the path") from None
    with file:
        yield Wheel(path, file)
