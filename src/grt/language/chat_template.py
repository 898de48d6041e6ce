"""Turns messages into a prompt as transformers' `apply_chat_template` does, in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from grt.errors import InputError
from grt.language.hub import MISSING_EXTRA
from grt.language.packed_tokeniser import printable

MAX_CPU_SECONDS = 5
MAX_MEMORY = 512 << 20
MAX_CHARACTERS = 4 << 20

_MAX_WAIT_SECONDS = 60  # This stops a process that gets no CPU time, or uses none.
# Python, the clock and the confinement read these variables. Others may hold tokens and passwords.
_INHERITED_PREFIXES = ("PYTHON", "LD_LIBRARY_PATH", "TZ", "HOME", "GRT_HOME", "XDG_DATA_HOME")


class UnusableTemplate(InputError):
    """The model's chat template is at fault, and not the messages. `cause` may come from the template."""

    def __init__(self, cause: str, advice: str = "send a plain prompt in place of messages") -> None:
        self.cause = printable(cause)
        super().__init__(f"the model's chat template is unusable ({self.cause}); {advice}")


def default_template(template: object) -> str | None:
    """Returns the template to use, given one, none, or several with names."""
    if isinstance(template, list):
        entries = [entry for entry in template if isinstance(entry, dict)]
        template = {str(entry.get("name")): entry.get("template") for entry in entries}
    if isinstance(template, dict):
        template = template.get("default")
        if template is None:
            raise UnusableTemplate('none of its named templates is called "default"')
    if not isinstance(template, str | None):
        raise UnusableTemplate("it is not text")
    return template or None


def render(template: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]) -> str:
    """Returns the prompt for these messages, which ends where the assistant's answer begins."""
    if not find_spec("jinja2"):
        raise InputError(MISSING_EXTRA)
    conversation = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    request = {
        "template": template,
        "variables": {**special_tokens, **conversation},
        "cpu_seconds": MAX_CPU_SECONDS,
        "memory": MAX_MEMORY,
        "max_characters": MAX_CHARACTERS,
    }
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-m", "grt.language.renderer"],
            input=json.dumps(request).encode(),
            capture_output=True,
            env={name: value for name, value in os.environ.items() if name.startswith(_INHERITED_PREFIXES)},
            timeout=_MAX_WAIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UnusableTemplate(f"it did not finish in {_MAX_WAIT_SECONDS} seconds") from None
    if process.returncode in (-signal.SIGKILL, -signal.SIGXCPU):
        raise UnusableTemplate(f"it was stopped at its limit of {MAX_CPU_SECONDS} seconds of CPU time")
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnusableTemplate(f"its process ended with status {process.returncode}. {last_line}")
    reply = json.loads(process.stdout)
    if "error" in reply:
        raise UnusableTemplate(reply["error"])
    return str(reply["text"])


class ChatTemplate:
    def __init__(self, template: str, special_tokens: Mapping[str, str]) -> None:
        self._template, self._special_tokens = template, special_tokens

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        return render(self._template, messages, self._special_tokens)
