"""Runs a program where there is little room to write."""

import os
import subprocess

import pytest

_OWN_MOUNTS = ("unshare", "--user", "--map-current-user", "--keep-caps", "--mount")


def _run(host, words):
    environment = os.environ | {"GRT_HOME": str(host.home)}
    return subprocess.run(
        list(map(str, words)), cwd=host.folder, env=environment, capture_output=True, text=True, timeout=300
    )


def on_small_disk(host, kib, *words):
    """The folder `small` is a file system of that size, which only this program sees."""
    (host.folder / "small").mkdir(exist_ok=True)
    mount = f"mount -t tmpfs -o size={kib}k tmpfs small"
    if _run(host, ["sh", "-c", f"{' '.join(_OWN_MOUNTS)} {mount}"]).returncode:
        pytest.skip("this user may not mount a file system")
    return _run(host, [*_OWN_MOUNTS, "sh", "-c", f'{mount} && exec "$@"', "sh", *words])


def with_file_limit(host, size, *words):
    """As under `ulimit -f`, in bytes. Python would cut its compiled files short there, so it writes none."""
    return _run(host, ["env", "PYTHONDONTWRITEBYTECODE=1", "prlimit", f"--fsize={size}", *words])
