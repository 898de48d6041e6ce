"""Defines `LocalService`, which runs each role's commands for `grt chat` and a benchmark."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from grt.errors import GpuError, InputError, LinkError, TrustError
from grt.sealed.local_parties import gather
from grt.tee.child_process import ChildProcess

OWNER, HOST = "owner", "host"

_ERRORS = {kind.exit_code: kind for kind in (InputError, TrustError, LinkError, GpuError)}
_UNCONFINED = "--allow-unconfined"  # Not every kernel has Landlock, and on one machine it protects nobody.
_SETTINGS_OF_REAL_SERVICES = ("GRT_HOST_", "GRT_PROXY")


class Listening(NamedTuple):
    url: str
    process: ChildProcess

    @property
    def port(self) -> str:
        return self.url.rpartition(":")[2]


class LocalService:
    """The homes are in a temporary folder. That and all the processes end with the `with` block."""

    def __init__(self, users: Sequence[str]) -> None:
        self._users = users
        self._processes: list[ChildProcess] = []
        with contextlib.ExitStack() as cleanup:
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="grt-roles-")))
            gather(self.folder, (OWNER, *users), only_through_first=True)
            self._cleanup = cleanup.pop_all()
        self._sealed = self.folder / "model.sealed"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.stop_all()

    def stop_all(self) -> None:
        while self._processes:
            self._processes.pop().close()

    def seal(self, model: str, *options: object) -> Any:
        """Returns what `grt seal model --json` reports."""
        words = ("--hide-architecture", "--json", "-o", self._sealed, *options, "--", model)
        return json.loads(self.run(OWNER, "seal", "model", *words))

    def remove_model(self) -> None:
        """Frees the disk once the host has loaded the model, so that not even a kill leaves much behind."""
        self._sealed.unlink()

    def start_host(self, *options: object) -> Listening:
        return self._listen(HOST, "host", self._sealed, *options)

    def release(self, host: Listening) -> None:
        self.run(OWNER, "release", host.url, "--model", self._sealed, _UNCONFINED, "--admit", *self._users)

    def start_proxy(
        self, user: str, host: Listening, *options: object, environment: Mapping[str, str] | None = None
    ) -> Listening:
        return self._listen(user, "proxy", host.url, _UNCONFINED, *options, environment=environment)

    def run(self, role: str, *words: object) -> str:
        """Runs a command in the role's home, and returns what it prints. Its error is raised here."""
        process = self._start(role, words, {})
        printed = process.stdout.read().decode()
        if process.exit_status():
            raise self.failure(role, process)
        process.close()
        return printed

    def failure(self, role: str, process: ChildProcess) -> Exception:
        """Returns the error with which one of the role's commands has ended."""
        status, log = process.exit_status(), self._log(role).read_text(errors="replace").strip()
        if status < 0:
            return GpuError(
                f"the {role}'s process was ended by signal {-status}; if memory ran out, free some"
            )
        if status not in _ERRORS:
            return RuntimeError(f"the {role}'s process ended with status {status}:\n{log}")
        return _ERRORS[status](log.rpartition("\n")[2].removeprefix("grt: "))

    def _listen(self, role: str, *words: object, environment: Mapping[str, str] | None = None) -> Listening:
        process = self._start(role, words if "--port" in words else (*words, "--port", 0), environment or {})
        if not (line := process.stdout.readline().decode()):
            raise self.failure(role, process)
        return Listening(line.split()[-1], process)

    def _start(self, role: str, words: Sequence[object], environment: Mapping[str, str]) -> ChildProcess:
        unset = {name: "" for name in os.environ if name.startswith(_SETTINGS_OF_REAL_SERVICES)}
        variables = {**unset, "GRT_HOME": str(self.folder / role), **environment}
        with self._log(role).open("ab") as log:
            process = ChildProcess(__package__, (log.fileno(), *words), log.fileno(), variables)
        self._processes.append(process)
        return process

    def _log(self, role: str) -> Path:
        return self.folder / f"{role}.log"
