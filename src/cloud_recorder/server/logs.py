"""A server's log: one JSON object on each line. Callers must never log anything of a user's model or data."""

import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from cloud_recorder.tracebacks import redacted_traceback

_BACKLOG = 10_000  # lines
_LAST_LINES_SECONDS = 1.0

_logger = logging.getLogger("grt.recorder")


def log(event: str, level: int = logging.INFO, **fields: object) -> None:
    """Logs an event. Each of `fields` becomes a key of its JSON object."""
    _logger.log(level, event, extra={"fields": fields})


class _ThreadedHandler(logging.Handler):
    """A handler that writes from its own thread, so that a stuck or full log never stops the server.

    Lines that it cannot write are dropped, and the next line that it writes says how many.
    """

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        # Each entry comes with the number of lines dropped just before it. None ends the thread.
        self._lines: queue.Queue[tuple[dict[str, object], int] | None] = queue.Queue(_BACKLOG)
        self._dropped = 0
        self._thread = threading.Thread(target=self._write_lines, name="grt-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info and record.exc_info[1]:
            fields["where"] = redacted_traceback(record.exc_info[1])
        try:
            self._lines.put_nowait((entry | fields, self._dropped))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def finish(self) -> None:
        """Gives the thread a moment to write the last lines."""
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(_LAST_LINES_SECONDS)

    def _write_lines(self) -> None:
        dropped = 0
        unwritten = b""
        while item := self._lines.get():
            entry, dropped_before = item
            dropped += dropped_before
            unwritten = self._try_write(unwritten)  # half a line would corrupt the next one too
            if unwritten:
                dropped += 1
                continue
            if dropped:
                entry["lines_dropped"] = dropped
                dropped = 0
            unwritten = self._try_write(json.dumps(entry).encode() + b"\n")

    def _try_write(self, data: bytes) -> bytes:
        """Writes as much as it can, and returns the rest."""
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._fd, data) :]
        return data


@contextlib.contextmanager
def json_lines(fd: int) -> Iterator[None]:
    """Writes the log to `fd` while the block runs. Warnings that libraries log go there too."""
    writer = _ThreadedHandler(fd)
    logging.root.addHandler(writer)
    _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logging.root.removeHandler(writer)
        writer.finish()
