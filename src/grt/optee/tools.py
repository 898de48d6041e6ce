"""Runs the programs that build the platform, and checks that the system has them."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from grt.errors import InputError

QEMU = "qemu-system-aarch64"
CROSS_PREFIX = "aarch64-linux-gnu-"

_PACKAGES = (
    *("qemu-system-arm", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"),
    *("gcc", "libc6-dev", "make", "dpkg-dev"),
    *("device-tree-compiler", "python3-pyelftools", "python3-cryptography", "cpio", "xz-utils", "meson"),
    *("ninja-build", "libglib2.0-dev", "libpixman-1-dev", "libfdt-dev", "libssl-dev"),
)
_LINES_SHOWN = 12
# The user's settings for other builds would break these, which choose their own compilers and flags.
_KEPT_VARIABLES = re.compile(r"PATH|HOME|TMPDIR|\w+_proxy", re.IGNORECASE)


class ToolFailed(InputError):
    """A program has failed."""

    def __init__(self, program: object, output: str) -> None:
        lines = output.strip().splitlines()[-_LINES_SHOWN:] or ["no output"]
        super().__init__("\n  ".join([f"{program} has failed while building the platform:", *lines]))
        self.last_line = lines[-1].rstrip(".")


def run_tool(
    words: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None = None, stdin: str = ""
) -> str:
    """Runs a program in `folder`, and returns its output. Raises `ToolFailed`."""
    environment = {name: value for name, value in os.environ.items() if _KEPT_VARIABLES.fullmatch(name)}
    environment["PATH"] = f"/usr/bin:{environment.get('PATH', '')}"  # The builds need the system's Python.
    done = subprocess.run(
        words,
        cwd=folder,
        env={**environment, **(variables or {})},
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise ToolFailed(words[0], done.stderr or done.stdout)
    return done.stdout


def missing_packages() -> list[str]:
    """Returns the packages of Debian that the build needs, and that are not installed."""
    words = ["dpkg-query", "--show", "--showformat", "${Package} ${db:Status-Status}\n", *_PACKAGES]
    installed = subprocess.run(words, capture_output=True, text=True).stdout.splitlines()
    return [package for package in _PACKAGES if f"{package} installed" not in installed]


def require_packages() -> None:
    """Refuses a system that lacks a package, and says how to install it."""
    if not shutil.which("dpkg-query"):
        raise InputError(
            "the platform optee is built from Debian's packages; use Debian 12, or a container of it"
        )
    if missing := " ".join(missing_packages()):
        raise InputError(
            "the platform optee needs more system packages; as root, run "
            f"`apt-get update && apt-get install --no-install-recommends {missing}`"
        )


def qemu_version() -> str:
    """Returns the version of Debian's source package from which the installed QEMU was built."""
    text = subprocess.run([QEMU, "--version"], capture_output=True, text=True).stdout
    if not (match := re.search(r"\(Debian (1:7\.2\+[^\s)]+?)(\+b\d+)?\)", text)):
        found = text.partition("\n")[0]
        raise InputError(
            f"the platform optee needs Debian 12's QEMU 7.2, but {QEMU} is {found!r}; "
            "use Debian 12, or a container of it"
        )
    return match[1]
