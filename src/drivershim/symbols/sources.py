"""Loads the C run time that rewritten drivers call, from the folder `runtime/`.

Rewritten files are already preprocessed and can include nothing, so the headers are pasted in as text.
"""

from importlib.resources import files

from replayer.expressions import MAX_NODES

MAX_LOOP_VARIABLES = 32

_UNITS = ("calls.c", "memory.c", "polls.c", "requests.c", "values.c")


def _read(name: str) -> str:
    return (files(__package__) / "runtime" / name).read_text()


def driver_header() -> str:
    """Returns the declarations that go at the top of every rewritten file."""
    return _read("driver.h")


def runtime_sources() -> dict[str, str]:
    """Returns the run time's C files by name, each ready to compile alone."""
    limits = f"enum {{ GRT_MAX_NODES = {MAX_NODES}, GRT_MAX_LOOP_VARIABLES = {MAX_LOOP_VARIABLES} }};\n"
    headers = driver_header() + limits + _read("internal.h")
    return {f"grt_{name}": headers + _read(name) for name in _UNITS}
