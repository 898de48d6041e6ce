"""A real `grt host`, as its operator sees it."""

import asyncio
import contextlib
import json
import os
import signal
import urllib.error

from prometheus_client.parser import text_string_to_metric_families

from support.commands import WAIT_SECONDS, descendants, wait_until
from support.hosting import listening
from support.service import DIRECT


class Host:
    def __init__(self, url, process, log, log_start):
        self.url, self.process, self._log, self._log_start = url, process, log, log_start
        self.port = int(url.rpartition(":")[2])

    def get(self, path):
        try:
            with DIRECT.open(self.url + path, timeout=WAIT_SECONDS) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def status(self):
        return json.loads(self.get("/status")[1])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        (value,) = (each.value for each in samples if (each.name, each.labels) == (name, labels))
        return value

    def ended(self, outcome):
        return self.metric("grt_host_connections_total", outcome=outcome)

    def log(self):
        return [json.loads(line) for line in self._log.read_bytes()[self._log_start :].splitlines()]

    def logged(self, event):
        """Waits for an event in the log, and returns its last entry."""
        return wait_until(lambda: [entry for entry in self.log() if entry["event"] == event])[-1]

    def tee_pid(self):
        (pid,) = (pid for pid, command in descendants(self.process.pid).items() if "client_tee" in command)
        return pid

    @contextlib.contextmanager
    def tee_paused(self):
        os.kill(pid := self.tee_pid(), signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def hosting(device, sealed, env=None, **settings):
    flags = [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]
    (log := device.folder / "host.log").touch()
    log_start = log.stat().st_size
    with listening(device, "host", sealed, *flags, **env or {}) as (url, process):
        yield Host(url, process, log, log_start)


async def until(condition):
    """Waits without holding up the event loop, whose connections must go on sending heartbeats."""
    return await asyncio.to_thread(wait_until, condition)
