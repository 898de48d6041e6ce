"""Asks a Python installation for the parts that a TEE or a recorder would measure in it."""

import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec

import grt_trust
from grt.errors import InputError, as_user_errors
from grt_trust.boot.measured_files import LIBRARIES, modules_of
from grt_trust.boot.measurement import Part, Party, measure

_TIMEOUT_SECONDS = 120
# It loads this grt's boot layer and nothing beside it, so the other installation needs no grt.
_QUESTION = """
import importlib.machinery, importlib.util, json, sys
sys.modules["grt_trust"] = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("grt_trust", sys.argv[1])
)
from grt_trust.boot.measurement import runtime_parts
parts = {party: runtime_parts(party) for party in sys.argv[2:]}
print(json.dumps({"parts": parts, "extension_suffix": importlib.machinery.EXTENSION_SUFFIXES[0]}))
"""


class Installation(msgspec.Struct):
    parts: dict[Party, list[Part]]  # the interpreter, and those of the party's libraries that it has
    extension_suffix: str  # such as .cpython-311-x86_64-linux-gnu.so


def ask(python: str, *parties: Party) -> Installation:
    """Runs the interpreter as a TEE is run, and returns what it measures."""
    advice = "name the executable of CPython 3.11 or later, such as .venv/bin/python"
    command = [python, "-P", "-c", _QUESTION, grt_trust.__file__, *parties]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        return msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=Installation)
    except OSError as error:
        raise InputError(f"cannot run {python!a}: {error.strerror}; {advice}") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{python!a} gave no answer in {_TIMEOUT_SECONDS} seconds; {advice}") from None
    except msgspec.DecodeError:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or "it gave no answer"
        raise InputError(f"{python!a} cannot measure itself ({cause}); {advice}") from None


def tee_measurement(engine_code: bytes) -> str:
    """Returns the measurement of a TEE that this process starts."""
    runtime = ask(sys.executable, "device").parts["device"] if _has_libraries_of_its_own() else None
    with as_user_errors():
        return measure("device", engine_code, runtime).measurement


def _has_libraries_of_its_own() -> bool:
    """Returns whether a folder that this program has first on its path shadows one of the TEE's libraries."""
    inherited = {Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(":") if entry}
    standard = str(Path(os.__file__).parent)
    first = sys.path[: sys.path.index(standard)] if standard in sys.path else sys.path
    own = [entry for entry in first if Path(entry).resolve() not in inherited]
    return any(PathFinder.find_spec(name, own) for each in LIBRARIES["device"] for name in modules_of(each))
