"""Prints the commands' results and progress, and checks their output files before any work starts.

Results go to stdout. Progress goes to stderr, and only once the work has taken long enough to need it.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from grt.errors import InputError
from grt.files import check_writable
from grt.inference.progress import ProgressListener

_QUIET_SECONDS = 1.5
_TERMINAL_INTERVAL = 0.2
_LOG_INTERVAL = 10.0
_BAR_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


class ProgressDisplay(ProgressListener):
    """A line of progress on stderr. On a terminal it is redrawn, and elsewhere it is printed now and then."""

    def __init__(self) -> None:
        self._text = "starting"
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Erases the line, and writes nothing more, so that other text can have the terminal."""
        self._stopped.set()
        self._thread.join()

    def stage(self, text: str) -> None:
        self._text = text

    def loaded(self, done: int, total: int) -> None:
        bar = "#" * (_BAR_WIDTH * done // max(total, 1))
        self.stage(f"loading the weights [{bar:.<{_BAR_WIDTH}}] {size_text(done)} of {size_text(total)}")

    def say(self, line: str) -> None:
        """Prints a line that stays on the screen, above the line of progress."""
        erase = _ERASE_LINE if sys.stderr.isatty() else ""
        print(f"{erase}{line}\n", end="", file=sys.stderr, flush=True)

    def _show(self) -> None:
        started = time.monotonic()
        terminal = sys.stderr.isatty()
        pause = _QUIET_SECONDS if terminal else _LOG_INTERVAL
        while not self._stopped.wait(pause):
            line = f"{self._text} ({time.monotonic() - started:.0f} s)"
            print(_ERASE_LINE + line if terminal else line + "\n", end="", file=sys.stderr, flush=True)
            pause = _TERMINAL_INTERVAL if terminal else _LOG_INTERVAL
        if terminal:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


def report(as_json: bool, facts: Mapping[str, Any], text: str) -> None:
    """Prints a command's result: `facts` as one JSON object with `--json`, and otherwise `text`."""
    emit(json.dumps(facts) if as_json else text)


def emit(text: str, end: str = "\n") -> None:
    """Prints a line of the result, and ends the command without a traceback if stdout cannot take it."""
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        # Python flushes stdout again when it exits, and that would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as in `grt inspect --actions | head`
            sys.exit(128 + signal.SIGPIPE)
        raise InputError(f"cannot write to stdout: {error.strerror}; send it elsewhere") from None


def check_output(output: Path, *sources: str | Path) -> None:
    """Refuses, before any long work, an output that is unwritable, is one of `sources`, or is stdout."""
    check_writable(output)
    for source in sources:
        if _same_file(output, source):
            raise InputError(f"the output would replace {source}, which this command reads; choose another")
    if _same_file(output, "/dev/stdout") and not output.is_char_device():
        raise InputError("the output cannot go to stdout, which carries the report; name a file")


def _same_file(first: Path, second: str | Path) -> bool:
    try:
        return first.samefile(second)
    except (OSError, ValueError):
        return False


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table whose first column is aligned left, and the others right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as drawn:
        console.print(table)
    emit(drawn.get().rstrip("\n"))


def size_text(size: float) -> str:
    """Returns a number of bytes as text, such as "1.5 MB"."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
