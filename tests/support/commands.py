"""Runs the `grt` command as a user would."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from support.json_keys import check_keys

GRT = (sys.executable, "-P", "-m", "grt")
WAIT_SECONDS = 120  # The longest wait for what must happen. It only ends a test that would hang.


class Device:
    """A folder with a home of its own, in which commands run."""

    program = GRT

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        folder.mkdir(exist_ok=True)

    def start(self, *words, errors=subprocess.PIPE, **env):
        return subprocess.Popen(
            [*self.program, *map(str, words)],
            cwd=self.folder,
            env=os.environ | {"GRT_HOME": str(self.home)} | env,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )

    def attempt(self, *words, **env):
        process = self.start(*words, **env)
        out, err = process.communicate(timeout=300)
        if out and "--json" in words:
            check_keys(words, json.loads(out))
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def run(self, *words):
        done = self.attempt(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def report(self, *words):
        return json.loads(self.run(*words, "--json"))

    def refusal(self, code, *words, **env):
        """Returns the one line that a failing command prints, and checks that it leaves no file behind."""
        before = set(self.folder.iterdir()) | {self.home}
        done = self.attempt(*words, **env)
        assert (done.returncode, done.stdout) == (code, ""), done.stderr
        (line,) = (line for line in done.stderr.splitlines() if not line.endswith(" s)"))  # progress aside
        assert set(self.folder.iterdir()) <= before
        return line

    def outputs(self, *words, feeds):
        np.savez(self.folder / "in.npz", **feeds)
        self.run(*words, "--input", "in.npz", "-o", "out.npz")
        return dict(np.load(self.folder / "out.npz"))

    @contextlib.contextmanager
    def serving(self, *words, **env):
        """Yields the recorder's address and its process."""
        process = self.start("serve", "--port", 0, *words, **env)
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on ws://127.0.0.1:"), process.stderr.read()
            yield line.split()[-1], process
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=WAIT_SECONDS)


def descendants(pid):
    """Returns the live processes below `pid`, with their command lines."""
    found = {}
    listings = []
    with contextlib.suppress(OSError):  # It may end meanwhile.
        listings = list(Path(f"/proc/{pid}/task").glob("*/children"))
    for listing in listings:
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found[child] = Path(f"/proc/{child}/cmdline").read_text().replace("\0", " ")
                found |= descendants(child)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, seconds=WAIT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
