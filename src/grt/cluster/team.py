"""Defines `Team`, which runs tasks on each device's own worker, and goes on without any that is lost."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any, TypeVar

from grt.cluster import tasks
from grt.errors import Error, GpuError, LinkError

_Result = TypeVar("_Result")
_Replica = TypeVar("_Replica")

_ROLL_CALL_SECONDS = 0.5  # Dask lets a task wait for ever for its worker, so a wait checks who is left.


class Team:
    """The workers of a job's devices. A *replica* is an object that lives on one from task to task."""

    def __init__(self, client: Any, workers: Mapping[str, str], warn: Callable[[str], None]) -> None:
        """`workers` has the address of each device's worker, by the device's id."""
        self._client, self._warn = client, warn
        self.workers = dict(workers)  # those that are left
        self._name = secrets.token_hex(16)
        self._holders: dict[str, Any] = {}
        self._turn = 0

    def run(
        self, function: Callable[..., _Result], arguments: Mapping[str, Sequence[Any]]
    ) -> dict[str, _Result]:
        """Calls a function on these devices' workers, and returns the results of those that are not lost."""
        with scheduler_errors(self._client):
            return self._results(
                {
                    device: self._start(device, tasks.attempt, function, *given)
                    for device, given in arguments.items()
                    if device in self.workers
                }
            )

    def hold(self, make: Callable[..., object], arguments: Mapping[str, Sequence[Any]]) -> None:
        """Makes a replica on each worker. An actor holds it, so that Dask ends it if this process dies."""
        with scheduler_errors(self._client):
            for device in self.workers:
                self._holders[device] = self._submit(device, tasks.Holder, self._key(device), actor=True)
        self.run(
            tasks.install,
            {
                device: (holder, self._key(device), make, *arguments[device])
                for device, holder in self._holders.items()
            },
        )

    def ask(
        self, method: Callable[..., _Result], *arguments: Any, devices: Sequence[str] | None = None
    ) -> dict[str, _Result]:
        """Calls a method of each replica, or of those of `devices`."""
        chosen = self.workers if devices is None else devices
        return self.run(tasks.call, {device: (self._key(device), method, *arguments) for device in chosen})

    def all_gather(
        self,
        produce: Callable[[_Replica, int, Any], Any],
        sources: Sequence[Any],
        consume: Callable[[_Replica, Sequence[Any]], _Result],
    ) -> _Result:
        """Deals `sources` out to the replicas to make a part of each, and has every replica consume them all.

        The parts go straight from worker to worker. Returns what any one replica has made of them.
        """
        turn, self._turn = self._turn, self._turn + 1
        outcomes: dict[str, _Result] = {}
        with scheduler_errors(self._client):
            # After a loss, some replicas may be a turn ahead. Those that are not make all the parts again.
            while behind := [device for device in self.workers if device not in outcomes]:
                parts = [
                    self._submit(device, tasks.produce, self._key(device), turn, produce, index, source)
                    for index, source in enumerate(sources)
                    for device in [behind[index % len(behind)]]
                ]
                futures = {
                    device: self._start(device, tasks.consume, self._key(device), turn, consume, *parts)
                    for device in behind
                }
                done = self._results(futures, until_loss=True)
                outcomes |= {device: outcome[0] for device, outcome in done.items() if outcome}
        return next(iter(outcomes.values()))

    def lose(self, device: str, cause: Error) -> None:
        """Goes on without a device, or raises its cause if it was the last."""
        if self.workers.pop(device, None) is None:
            return
        self._holders.pop(device, None)
        reason = str(cause).partition(";")[0]
        if not self.workers:
            raise type(cause)(f"the last device, {device}, is lost: {reason}; check it, and attest again")
        self._warn(f"device {device} is lost: {reason}; the work goes on with {len(self.workers)}")

    def dismiss(self, method: Callable[..., None]) -> None:
        """Calls a last method of each replica that can still be reached, and lets go of them all."""
        self._warn = lambda _: None
        with contextlib.suppress(Error):  # Every task has ended before one's error is raised.
            self.ask(method, devices=list(self._holders))
        self._holders.clear()

    def _key(self, device: str) -> bytes:
        return f"{self._name} {device}".encode()

    def _submit(self, device: str, function: Callable[..., object], *given: Any, actor: bool = False) -> Any:
        """Starts a task whose result stays on the worker."""
        return self._client.submit(function, *given, workers=[self.workers[device]], pure=False, actor=actor)

    def _start(self, device: str, function: Callable[..., object], *given: Any) -> Future[Any]:
        """Starts a task whose result comes here."""
        executor = self._client.get_executor(workers=[self.workers[device]], pure=False)
        started: Future[Any] = executor.submit(function, *given)
        return started

    def _results(self, futures: Mapping[str, Future[Any]], until_loss: bool = False) -> dict[str, Any]:
        """Waits for all that can still finish, or with `until_loss` only until a worker has left."""
        count = len(self.workers)
        try:
            while wait([futures[it] for it in futures.keys() & self.workers], _ROLL_CALL_SECONDS).not_done:
                self._call_roll()
                if until_loss and len(self.workers) < count:
                    break
            results = {
                it: futures[it].result() for it in self.workers if it in futures and futures[it].done()
            }
        finally:
            for future in futures.values():
                future.cancel()
        for device, result in list(results.items()):
            if isinstance(result, GpuError):
                self.lose(device, results.pop(device))
            elif isinstance(result, Error):
                result.args = (f"on device {device}, {result}",)
                raise result
        return results

    def _call_roll(self) -> None:
        present = self._client.nthreads()
        for device in [device for device, worker in self.workers.items() if worker not in present]:
            self.lose(device, LinkError("its worker has left the cluster"))


@contextlib.contextmanager
def scheduler_errors(client: Any) -> Iterator[None]:
    """Reports a broken link to the scheduler as a LinkError, whichever way Dask tells of it."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError | CancelledError) or client.status != "running":
            raise LinkError("the link to Dask's scheduler is lost; check it, and attest again") from None
        raise
