"""Runs `grt` commands for several homes in the test's own process."""

import contextlib
import io
import subprocess

import pytest

from grt.cli.app import app
from grt.errors import Error
from support.commands import Device


class Machine(Device):
    """Machines share a folder for their files. Commands run in this process, which saves their imports."""

    def __init__(self, folder, name):
        super().__init__(folder)
        self.home = folder / name

    def attempt(self, *words):
        out, err, code = io.StringIO(), io.StringIO(), 0
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            patch.setenv("GRT_HOME", str(self.home))
            patch.chdir(self.folder)
            try:
                app(list(map(str, words)), standalone_mode=False)
            except Error as error:
                code = error.exit_code
                print(error, file=err)
        return subprocess.CompletedProcess(words, code, out.getvalue(), err.getvalue())

    def enrol(self, maker, *options, days=()):
        self.run("init", "--request", "request", *options)
        role = [option for option in options if option == "--recorder"]
        maker.run("trust", "certify", "request", "-o", "answer", *role, *days)
        self.run("trust", "add", "answer")
        return self

    def files(self):
        return {path: path.read_bytes() for path in self.home.rglob("*") if path.is_file()}
