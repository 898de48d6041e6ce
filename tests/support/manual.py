"""Follows a page of the manual. Each prompt, such as `cloud$`, is a machine with a home."""

import contextlib
import hashlib
import io
import json
import re
import shlex
from pathlib import Path

import typer

from grt.cli.app import app
from support.commands import Device
from support.hosting import UNCONFINED, listening
from support.json_keys import check_keys

SERVER = "ws://cloud:8470"
ADDRESSES = {"host": "http://host:8471", "proxy": "http://127.0.0.1:8472"}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(block):
    """Each with its prompt, and without its comment."""
    for line in block.replace("\\\n", "").splitlines():
        prompt, rest = re.fullmatch(r"(?:(\w+)\$ +)?(.*?)(?: +#.*)?", line).groups()
        yield from ((prompt, each.strip()) for each in rest.split(";") if each.strip())


def parse(words):
    """Raises unless the command line takes them."""
    command, words = typer.main.get_command(app), list(words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("grt", words)
    return command


class Reader(contextlib.ExitStack):
    """Commands run in this process, which saves their imports; the TEEs and recorders are real."""

    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self.monkeypatch = folder, monkeypatch
        self.parties, self.names, self.urls = (), {}, {}
        self.programmer = "host"  # in whose home the Python runs
        self._server = self.enter_context(contextlib.ExitStack())
        monkeypatch.chdir(folder)

    def python(self, block):
        self.monkeypatch.setenv("GRT_HOME", str(self.folder / self.programmer))
        exec(self._on_loopback(block), self.names)

    def shell(self, block):
        for prompt, text in commands(block):
            for who in self.parties if prompt == "each" else [prompt or "host"]:
                self._run(who, self._on_loopback(text.replace("NAME", who)))

    def serve(self, home):
        """On loopback, whatever the page says."""
        self.urls[SERVER], _ = self._server.enter_context(self._device(home).serving())

    def listen(self, home, command, subject, address=None):
        """Starts a host or a proxy, in place of the one at this address."""
        options = [UNCONFINED] if command == "proxy" else []
        url, _ = self.enter_context(listening(self._device(home), command, subject, *options))
        self.urls[address or ADDRESSES[command]] = url
        return url

    def _device(self, home):
        device = Device(self.folder)
        device.home = self.folder / home
        return device

    def _on_loopback(self, text):
        for shown, real in self.urls.items():
            text = text.replace(shown, real)
        return text

    def _run(self, home, text):
        text, _, target = text.partition(" > ")
        words = [
            it
            for word in shlex.split(text)
            for it in (sorted(map(str, Path().glob(word))) if "*" in word else [word])
        ]
        if words[0].startswith("GRT_HOME="):
            home = words.pop(0).partition("=")[2]
        if words[0] == "kill":
            self._server.close()
        elif words[-1] == "&":
            parse(words[1:-1])
            if words[1] in ADDRESSES:
                self.listen(home, *words[1:3])
            else:
                self.serve(home)
        elif words[:2] == ["grt", "chat"]:  # It has tests of its own, with a terminal.
            parse(words[1:])
        elif words[0] == "grt":
            self.monkeypatch.setenv("GRT_HOME", str(self.folder / home))
            words = [self._hash() if word == "HASH" else word for word in words] + ["--yes"] * (
                "approve" in words
            )
            reports = any(
                "--json" in it.opts for it in parse(words[1:]).params
            )  # so its keys are checked too
            with contextlib.redirect_stdout(io.StringIO()) as output:
                assert not app(words[1:] + ["--json"] * reports, standalone_mode=False), text
            if reports:
                check_keys(words[1:], json.loads(output.getvalue()))
            if target:
                Path(target).write_text(output.getvalue())

    def _hash(self):
        return hashlib.sha256(Path("job.checkpoint").read_bytes()).hexdigest()
