"""Turns messages into a prompt as transformers' `apply_chat_template` does, in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from grt.errors import InputError
from grt.language.hub import EXTRA

MAX_CPU_SECONDS = 5
MAX_MEMORY = 512 << 20
MAX_CHARACTERS = 4 << 20

_MAX_WAIT_SECONDS = 60  # for a process that gets no CPU time, or uses none
# What Python, the clock and the confinement read. Other variables may hold tokens and passwords.
_INHERITED = ("PYTHON", "LD_LIBRARY_PATH", "TZ", "HOME", "GRT_HOME", "XDG_DATA_HOME")


def unusable(cause: str) -> InputError:
    """The cause may be the template's own words, which must not be able to command a terminal."""
    printable = "".join(each if each.isprintable() else " " for each in cause)
    return InputError(
        f"the model's chat template is unusable ({textwrap.shorten(printable, 300, placeholder=' ...')}); "
        "give --raw to send the prompt as it is"
    )


def render(template: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]) -> str:
    """The text ends where the assistant's answer begins."""
    if not find_spec("jinja2"):
        raise InputError(EXTRA)
    conversation = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    request = {
        "template": template,
        "variables": {**special_tokens, **conversation},
        "cpu_seconds": MAX_CPU_SECONDS,
        "memory": MAX_MEMORY,
        "max_characters": MAX_CHARACTERS,
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "grt.language.renderer"],
            input=json.dumps(request).encode(),
            capture_output=True,
            env={name: value for name, value in os.environ.items() if name.startswith(_INHERITED)},
            timeout=_MAX_WAIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise unusable(f"it did not finish in {_MAX_WAIT_SECONDS} seconds") from None
    if -done.returncode in (signal.SIGKILL, signal.SIGXCPU):
        raise unusable(f"it was stopped at its limit of {MAX_CPU_SECONDS} seconds of CPU time")
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise unusable(f"its process ended with status {done.returncode}. {last_line}")
    reply = json.loads(done.stdout)
    if "error" in reply:
        raise unusable(reply["error"])
    return str(reply["text"])
