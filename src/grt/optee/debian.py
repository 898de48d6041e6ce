"""Fetches the sources and the guest's packages from Debian, through the mirror that this machine's apt uses.

apt runs with lists of its own, so it needs no root and changes nothing. It checks Debian's signatures.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tarfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from grt.errors import InputError
from grt.optee.tools import ToolFailed, run_tool

HOST_SUITE = "bookworm"
_GUEST_SUITE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class FetchFailed(InputError):
    """Debian's archive cannot be reached, or no longer has a file."""


class Tarball(NamedTuple):
    """A project's source, as Debian's source package of it holds it."""

    package: str
    file: str
    sha256: str


TARBALLS = {
    "optee": Tarball(
        "optee-os",
        "optee-os_4.5.0.orig.tar.gz",
        "43c389f0505e8bc21d6fbaa8ea83ec67d1746ed14a537e3f505cd0e5b4cc2db9",
    ),
    "optee-client": Tarball(
        "optee-client",
        "optee-client_4.5.0.orig.tar.gz",
        "ac6dc2c0c253ea228ea230e537211a45475771050faf4e66fe64321de3a0a652",
    ),
    "tf-a": Tarball(
        "arm-trusted-firmware",
        "arm-trusted-firmware_2.12.1+dfsg.orig.tar.xz",
        "332c08d71867b7f0dce0bce4cb2abd80f19cb3e0a2de6fe07245c111189d6fb7",
    ),
    "libsodium": Tarball(
        "libsodium",
        "libsodium_1.0.18.orig.tar.gz",
        "d59323c6b712a1519a5daf710b68f5e7fde57040845ffec53850911f10a5d4f4",
    ),
    "zstd": Tarball(
        "libzstd",
        "libzstd_1.5.7+dfsg.orig.tar.xz",
        "0c092ef267edce57ba7f3f2645c861f72eaf5e76273c6c3632869423464b90a5",
    ),
}


class Archive:
    """Debian's archive. It works in `scratch`, and keeps checked tarballs in `downloads`.

    `own` gives the user's tarballs or trees by their names in `TARBALLS`. Those are used unchecked.
    """

    def __init__(self, scratch: Path, downloads: Path, own: Mapping[str, Path]) -> None:
        self._scratch = scratch
        self._downloads = downloads
        self._own = own

    def unpack(self, name: str, target: Path) -> Path:
        """Puts a project's source tree at `target`, and returns that."""
        source = self._own.get(name) or self._checked_tarball(name)
        if source.is_dir():
            return shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        if not tarfile.is_tarfile(source):
            raise InputError(f"{source} is neither a folder nor a tar archive; give {name}'s source as one")
        target.mkdir()
        run_tool(["tar", "-xf", source, "--strip-components=1", "--no-same-owner"], target)
        return target

    def unpack_qemu(self, version: str, target: Path) -> None:
        """Puts the source of this version of Debian's QEMU at `target`, with Debian's patches applied."""
        folder = self._new_folder("qemu")
        advice = "if Debian has replaced that version, run `apt-get install qemu-system-arm`"
        self._apt(["apt-get", "source", "--download-only", f"qemu={version}"], folder, advice)
        run_tool(["dpkg-source", "--no-copy", "-x", *folder.glob("*.dsc"), target], folder)

    def guest_packages(self) -> tuple[Path, Path]:
        """Returns the arm64 packages of Debian's current kernel and of a static BusyBox."""
        folder = self._new_folder("guest")
        listing = self._apt(["apt-cache", "-t", _GUEST_SUITE, "depends", "linux-image-arm64:arm64"], folder)
        kernel = re.findall(r"Depends: (linux-image[^\s:]+)", listing)[0]
        packages = [f"{name}:arm64/{_GUEST_SUITE}" for name in (kernel, "busybox-static")]
        self._apt(["apt-get", "download", *packages], folder)
        return next(folder.glob("linux-image*.deb")), next(folder.glob("busybox*.deb"))

    def _checked_tarball(self, name: str) -> Path:
        tarball = TARBALLS[name]
        kept = self._downloads / tarball.file
        if _has_hash(kept, tarball.sha256):
            return kept
        folder = self._new_folder(name)
        advice = f"or give a copy of {tarball.file} with --source {name}=FILE"
        self._apt(["apt-get", "source", "--tar-only", f"{tarball.package}/{_GUEST_SUITE}"], folder, advice)
        if not (folder / tarball.file).exists():
            raise FetchFailed(f"Debian no longer has {tarball.file}; upgrade grt, {advice}")
        if not _has_hash(folder / tarball.file, tarball.sha256):
            raise InputError(f"the fetched {tarball.file} lacks its known hash; try another mirror, {advice}")
        self._downloads.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(folder / tarball.file, kept))

    def _new_folder(self, name: str) -> Path:
        folder = self._scratch / f"fetched-{name}"
        folder.mkdir()
        return folder

    def _apt(self, words: list[str], folder: Path, advice: str = "then try again") -> str:
        try:
            return run_tool(words, folder, self._environment)
        except ToolFailed as error:
            raise FetchFailed(
                f"cannot fetch {words[-1]} from Debian: {error.last_line}; check the network, {advice}"
            ) from None

    @cached_property
    def _environment(self) -> dict[str, str]:
        """Makes apt's lists, and returns the variables that point it at them."""
        state = self._scratch / "apt"
        for name in ("lists/partial", "cache/archives/partial", "empty"):
            (state / name).mkdir(parents=True)
        (state / "status").touch()
        mirrors = _mirrors()
        lines = [f"deb-src [signed-by={_KEYRING}] {mirror} {suite} main" for suite, mirror in mirrors.items()]
        for kind in ("deb", "deb-src"):
            lines.append(
                f"{kind} [arch=arm64 signed-by={_KEYRING}] {mirrors[HOST_SUITE]} {_GUEST_SUITE} main"
            )
        (state / "sources.list").write_text("\n".join([*lines, ""]))
        settings = {
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": state / "empty",
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state / "cache",
            "APT::Architectures::": "arm64",
            "Acquire::Languages": "none",
        }
        (state / "apt.conf").write_text("".join(f'{key} "{value}";\n' for key, value in settings.items()))
        environment = {"APT_CONFIG": os.fspath(state / "apt.conf")}
        run_tool(["apt-get", "update", "-q", "--error-on=any"], state, environment)
        return environment


def _mirrors() -> dict[str, str]:
    """Returns the address from which this machine's apt takes each suite of Debian 12."""
    words = [
        "apt-get",
        "indextargets",
        "--no-release-info",
        "--format",
        "$(RELEASE) $(REPO_URI) $(COMPONENT)",
    ]
    listing = subprocess.run(words, capture_output=True, text=True).stdout
    mirrors: dict[str, str] = {}
    for suite, mirror in re.findall(
        rf"^({HOST_SUITE}(?:-security|-updates)?) (\S+) main$", listing, re.MULTILINE
    ):
        mirrors.setdefault(suite, mirror)
    if HOST_SUITE not in mirrors:
        raise FetchFailed(f"apt has no source for Debian 12 here; add a mirror of the suite {HOST_SUITE}")
    return mirrors


def _has_hash(path: Path, sha256: str) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256
