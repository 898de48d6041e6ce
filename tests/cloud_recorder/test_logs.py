"""The log when there is no room for it."""

import contextlib
import json
import os

from cloud_recorder.server import logs
from cloud_recorder.server.logs import json_lines, log
from support.commands import wait_until


def test_lines_that_find_no_room_are_counted_and_none_is_left_in_half(monkeypatch):
    monkeypatch.setattr(logs, "_LAST_LINES_SECONDS", 120)  # a busy machine must not lose the last lines
    reading, writing = os.pipe2(os.O_NONBLOCK)
    written, total = bytearray(), 100

    def has_caught_up():
        nonlocal total
        with contextlib.suppress(BlockingIOError):
            written.extend(os.read(reading, 1 << 20))
        log("later")
        total += 1
        return b"later" in written

    with os.fdopen(reading, "rb") as pipe:
        with os.fdopen(writing, "wb"), json_lines(writing):
            for _ in range(total):
                log("long", padding="x" * 100_000)  # more than the pipe holds
            wait_until(has_caught_up)
        written.extend(pipe.read())
    entries = [json.loads(line) for line in written.splitlines()]
    assert len(entries) < total == sum(1 + entry.get("lines_dropped", 0) for entry in entries)
