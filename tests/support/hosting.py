"""An owner, a host and users, each with a home, for the tests of hosted models."""

import asyncio
import contextlib
import json
import signal

from grt.home.folder import Home
from grt.hosted import link, owner
from grt.hosted.client import HostedClient, ModelRequirements
from grt.hosted.party import HostingParty
from grt.recordings.remote.endpoint import Route
from grt.sealed.model_file import HostedFile
from grt_trust.jobs.hosting import Admission, Budget, RecorderPolicy, Terms
from support.commands import WAIT_SECONDS, Device
from support.language_models import like_smollm
from support.parties import trust

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
UNCONFINED = "--allow-unconfined"  # Not every kernel has Landlock.


def tiny_chat_model(folder):
    """A random model whose tokens are bytes, with a chat template. It has no end token."""
    like_smollm(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@contextlib.contextmanager
def listening(device, command, *words, **env):
    """Runs `grt host` or `grt proxy`, and yields its address and its process. It logs to COMMAND.log."""
    with (path := device.folder / f"{command}.log").open("a") as log:
        port = () if "--port" in words else ("--port", 0)
        process = device.start(command, *words, *port, errors=log, **env)
    try:
        line = process.stdout.readline()
        assert line.startswith("listening on http://127.0.0.1:"), path.read_text()
        yield line.split()[-1], process
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=WAIT_SECONDS)


class Parties:
    """Each party trusts the host's authority and knows all the others. `devices` run their commands."""

    def __init__(self, folder, users=("alice", "bob")):
        self.folder = folder
        self.host = Device(folder / "host")
        Home(self.host.home).ensure()
        self.devices = {name: Device(folder / name) for name in ("owner", *users)}
        self.parties = {name: HostingParty.create(name, each.home) for name, each in self.devices.items()}
        self.owner = self.parties["owner"]
        for name, party in self.parties.items():
            trust(self.devices[name].home, self.host.home)
            for other in self.parties.values():
                party.add(other.public)

    def seal(self, source, *options, name="model"):
        """Runs `grt seal model` as the owner, and returns the path of the file."""
        self.devices["owner"].run("seal", "model", source, *options, "-o", self.folder / f"{name}.sealed")
        return self.folder / f"{name}.sealed"

    def terms(self, *names, expires=None, **budget):
        known = self.owner.known()
        return Terms({name: Admission(known[name], Budget(**budget)) for name in names}, expires=expires)

    async def release_async(self, url, sealed, terms):
        async with link.connect(Route.to_host(url), self.owner, as_owner=True, allow_unconfined=True) as tee:
            recorders = RecorderPolicy.of(self.owner.policy())
            manifest = self.owner.draft(HostedFile(sealed), tee.tee.id, terms, recorders, True)
            proposal = await owner.propose(tee, self.owner, manifest)
            return await owner.until_loaded(tee, await owner.approve(tee, self.owner, proposal))

    def release(self, url, sealed, *names, **options):
        return asyncio.run(self.release_async(url, sealed, self.terms(*names, **options)))

    def client(self, url, name, **requirements):
        return HostedClient(url, self.parties[name], ModelRequirements(allow_unconfined=True, **requirements))
