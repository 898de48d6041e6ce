"""The recorder's log: a JSON object on each line. Nothing of a model is ever given to it."""

import contextlib
import json
import logging
import os
import queue
import threading
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

_BACKLOG = 10_000  # lines
_LAST_LINES_SECONDS = 1.0

_logger = logging.getLogger("grt.recorder")


def log(event: str, level: int = logging.INFO, **fields: object) -> None:
    _logger.log(level, event, extra={"fields": fields})


def whereabouts(error: BaseException) -> list[str]:
    """An exception's type and frames, without its message, which may quote a model."""
    frames = traceback.extract_tb(error.__traceback__)
    return [type(error).__name__, *(f"{Path(at.filename).name}:{at.lineno} {at.name}" for at in frames)]


class _Writer(logging.Handler):
    """Writes from a thread, and drops what that cannot keep up with, so a stuck or full log stops nothing."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        self._lines: queue.Queue[tuple[dict[str, object], int] | None] = queue.Queue(_BACKLOG)
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="grt-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        more = dict(getattr(record, "fields", {}))
        if record.exc_info and record.exc_info[1]:
            more["where"] = whereabouts(record.exc_info[1])
        try:
            self._lines.put_nowait((entry | more, self._dropped))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(_LAST_LINES_SECONDS)

    def _write(self) -> None:
        dropped, rest = 0, b""
        while item := self._lines.get():
            entry, dropped = item[0], dropped + item[1]
            if rest := self._put(rest):  # half a line would spoil the next one too
                dropped += 1
                continue
            counted = entry | {"lines_dropped": dropped} if dropped else entry
            dropped, rest = 0, self._put(json.dumps(counted).encode() + b"\n")

    def _put(self, data: bytes) -> bytes:
        """What could not be written."""
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._fd, data) :]
        return data


@contextlib.contextmanager
def json_lines(fd: int) -> Iterator[None]:
    """Libraries' warnings go the same way."""
    writer = _Writer(fd)
    logging.root.addHandler(writer)
    _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logging.root.removeHandler(writer)
        writer.finish()
