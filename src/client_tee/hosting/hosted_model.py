"""The TEE's state while it hosts a model: its connections, and whatever the owners have released.

The host only moves ciphertext between the connections and `Relay`. Whatever goes wrong on one connection ends
that one alone. A model with an adapter is loaded only while both are released.
"""

import time

from client_tee.hosting.accounts import Rejection
from client_tee.hosting.base import Hosting
from client_tee.hosting.connection import PartyChannel
from client_tee.hosting.grant import Grant, ReleasedPart
from client_tee.hosting.release import Release
from client_tee.hosting.server import MAX_SENT_TO_EACH, Server
from client_tee.platforms.interface import Platform, acquire_gpu
from client_tee.protocol import commands
from client_tee.protocol import party_messages as messages
from client_tee.protocol.commands import Answer, Command, Failure, Phase, Relayed
from client_tee.protocol.party_messages import Conversations, Tensors, ToTee
from gpushim.messages import Failed
from grt_trust.errors import ChannelBroken, Malformed, Refused
from grt_trust.jobs import documents
from grt_trust.jobs.approval import JOB_REPORT, Approval, KeyEscrow
from grt_trust.jobs.hosting import HostingManifest
from grt_trust.jobs.manifest import AdapterCard
from grt_trust.os.text import printable

# Tokens leave in bursts this far apart, since each message takes the processor from the GPU's kernels.
_WORK_SECONDS = 0.08
_MAX_SENT = 16 << 20
_MESSAGE_OVERHEAD = 1 << 10

_NOT_RELEASED = "the host does not hold the {}'s key, as after a restart; ask its owner to run `grt release`"
_LOADING = "the host is still loading the model; try again soon"


class HostedModel(Hosting):
    def __init__(self, platform: Platform, window: memoryview, begin: commands.BeginHosting) -> None:
        acquire_gpu(platform)
        self._platform = platform
        self._window = window
        self._begin = begin
        self._adapter: AdapterCard | None = None
        self._expected = {
            ReleasedPart.MODEL: (begin.model, begin.owner)
        }  # each card's digest, and its owner's key
        if begin.adapter is not None:
            self._adapter = adapter = documents.decode(begin.adapter, AdapterCard)
            adapter.check(begin.model)
            self._expected[ReleasedPart.ADAPTER] = adapter.digest(), adapter.owner.key
        self._connections: dict[int, PartyChannel] = {}
        self._admitted: list[int] = []  # since the last answer
        self._proposals: dict[ReleasedPart, tuple[HostingManifest, KeyEscrow]] = {}
        self._grants: dict[ReleasedPart, Grant] = {}
        self._release: Release | None = None  # once all are granted
        self._served_before = 0  # under earlier releases
        self._announced = self._owners_phases()
        self._releases = 0
        self._draining = False
        self._notice = ""  # why the TEE has unloaded the model by itself, until the next release

    def execute(self, command: Command) -> Answer | None:
        if isinstance(command, commands.Relay):
            return self._relay(command)
        if not self._release or self._release.server:
            return Failure(Failed("trust", f"the hosted model takes no {type(command).__name__} now"))
        if isinstance(command, commands.GiveUpLoading):
            self._give_up(self._release, command.cause)
            return None
        answer = self._release.load(command, self._window)
        if self._server:
            self._send_statuses()
        return answer

    def follow_revocations(self) -> None:
        """Unloads a model whose recorder is revoked. The keys and accounts stay, for a new recording."""
        try:
            if self._release:
                self._release.require_unrevoked_recorder()
        except Refused as error:
            cause = str(error).partition(";")[0]
            self._notice = f"the host unloaded the model because of its recorder: {cause}"
            self._scrub(f"{self._notice}; try later")
            self._begin_loading()
            self._send_statuses()

    def _give_up(self, release: Release, hosts_cause: Failed) -> None:
        failure = release.failure
        self._unload()
        self._grants.clear()
        for connection in self._owners():
            if failure:
                known = failure if connection.owns is ReleasedPart.MODEL else release.redacted(failure)
                reason = f"at the host, {known.reason}"
            else:
                reason = f"the host says: {printable(hosts_cause.reason)}"
            if self._adapter:
                reason += "; the TEE has forgotten both keys, so both owners must release again"
            self._dismiss(connection, Rejection((failure or hosts_cause).blame, reason))

    @property
    def _server(self) -> Server | None:
        return self._release.server if self._release else None

    @property
    def _phase(self) -> Phase:
        if not self._release:
            return "pending" if self._grants else "waiting"
        if not self._release.server:
            return "loading"
        return "expired" if self._release.accounts.expired else "ready"

    def _owners_phases(self) -> dict[ReleasedPart, Phase]:
        """To each owner, the other's expiry looks like the other's withdrawal."""
        phases: dict[ReleasedPart, Phase] = dict.fromkeys(self._expected, "waiting")
        phase = self._phase
        for part, grant in self._grants.items():
            phases[part] = "pending" if phase == "expired" and not grant.accounts.expired else phase
        return phases

    def _relay(self, news: commands.Relay) -> Relayed:
        self._draining = news.draining
        for number in news.opened:
            self._close(number)
            self._connections[number] = PartyChannel(self._platform.identity)
        if self._phase == "expired":
            self._apply_terms()
            if self._announced != self._owners_phases():
                self._send_statuses()
        for number, ciphertext in news.received:
            self._receive(number, ciphertext)
        for number in news.closed:
            self._close(number)
        if server := self._server:
            server.turn_away_overdue()
            deadline = time.monotonic() + _WORK_SECONDS
            while (server.queue or server.running) and not server.work() and time.monotonic() < deadline:
                pass
            server.flush()
        return self._report()

    def _report(self) -> Relayed:
        sent, ended = [], []
        receivers = sum(each.backlog() > 0 for each in self._connections.values())
        share = min(_MAX_SENT // max(receivers, 1), MAX_SENT_TO_EACH)
        for number, connection in list(self._connections.items()):
            if ciphertext := connection.take(share):
                sent.append((number, ciphertext))
            if connection.is_over and not connection.backlog():
                ended.append(number)
                del self._connections[number]
        admitted, self._admitted = self._admitted, []
        server, stats = self._server, self._platform.kernel_stats
        running, waiting, served = (
            (len(server.running), len(server.queue), server.served) if server else (0, 0, 0)
        )
        busy = bool(running or waiting) or any(each.backlog() for each in self._connections.values())
        seconds, fallbacks = (stats.busy_seconds, len(stats.fallbacks)) if stats else (0.0, 0)
        served += self._served_before
        counts = running, waiting, served, seconds, fallbacks, self._releases
        return Relayed(sent, admitted, ended, self._phase, busy, *counts)

    def _receive(self, number: int, ciphertext: bytes) -> None:
        connection = self._connections.get(number)
        if not connection or connection.is_over:
            return
        try:
            for message in connection.receive(ciphertext):
                if isinstance(message, messages.Enquire) and not connection.has_enquired:
                    connection.has_enquired = True
                    release, _ = self._loaded()
                    connection.send(
                        messages.Introduction(release.manifest.cover, release.recorder, self._adapter)
                    )
                elif not connection.party:
                    self._admit(connection, message)
                    self._admitted.append(number)
                elif connection.owns:
                    self._serve_owner(connection, connection.owns, message)
                else:
                    self._serve_user(connection, message)
        except ChannelBroken:
            self._end(connection)
        except Rejection as rejection:
            self._dismiss(connection, rejection)
        except (Malformed, Refused) as error:
            self._dismiss(
                connection, Rejection("trust" if isinstance(error, Refused) else "input", str(error))
            )

    def _loaded(self) -> tuple[Release, Server]:
        if not self._release:
            missing = next(part for part in self._expected if part not in self._grants)
            reason = _NOT_RELEASED.format(missing.value)
            raise Rejection("not released", f"{self._notice}; {reason}" if self._notice else reason)
        if not self._release.server:
            raise Rejection("busy", _LOADING)
        return self._release, self._release.server

    def _admit(self, connection: PartyChannel, hello: ToTee) -> None:
        if not isinstance(hello, messages.Hello):
            raise _out_of_turn(hello)
        party, limit = connection.identify(hello.login), self._begin.limits.per_user_connections
        if sum(each.party == party for each in self._connections.values()) >= limit:
            raise Rejection(
                "busy", f"this party has {limit} connections, which is the host's limit; close one"
            )
        if hello.as_owner:
            part = ReleasedPart.ADAPTER if hello.of_adapter else ReleasedPart.MODEL
            if part not in self._expected:
                raise Rejection("trust", "the host serves no adapter; have it started with --adapter")
            if party != self._expected[part][1]:
                noun = "an adapter" if hello.of_adapter else "a model"
                raise Rejection("trust", f"the host serves {noun} of another owner; check its address")
            connection.party, connection.owns = party, part
            connection.channel.allow(documents.MAX_SIZE + _MESSAGE_OVERHEAD)
            connection.send(self._status(part))
            return
        release, server = self._loaded()
        if self._adapter and not hello.checks_adapter:
            raise Rejection("trust", "the model has an adapter, which your release cannot check; upgrade grt")
        release.accounts.require_admitted(party)
        if len(self._users()) >= self._begin.limits.connections:
            raise Rejection("busy", "the host has as many connections as it allows; try again later")
        connection.party = party
        connection.channel.allow(server.largest_request + _MESSAGE_OVERHEAD)
        interface = server.interface
        welcome = messages.Welcome(
            release.manifest.cover,
            release.recorder,
            interface if isinstance(interface, Conversations) else None,
            interface if isinstance(interface, Tensors) else None,
            bool(release.description.tokeniser),
            release.accounts.left(party),
            release.accounts.expires,
            self._adapter,
        )
        connection.send(welcome)

    def _serve_user(self, connection: PartyChannel, message: ToTee) -> None:
        release, server = self._loaded()
        match message:
            case messages.Generate() | messages.Infer() if message.number > connection.last_number:
                connection.last_number = message.number
                try:
                    if self._draining:
                        raise Rejection("busy", "the host is shutting down; try again soon")
                    server.submit(connection, message)
                except Rejection as rejection:
                    connection.reject(message.number, rejection)
            case messages.Cancel(number):
                server.cancel(connection, number)
            case messages.AskTokeniser() if not connection.has_tokeniser:
                connection.has_tokeniser = True
                connection.send(messages.TokeniserFile(release.description.tokeniser))
            case _:
                raise _out_of_turn(message)

    def _serve_owner(self, connection: PartyChannel, part: ReleasedPart, message: ToTee) -> None:
        match message:
            case messages.Propose(data, nonce):
                manifest = documents.decode(data, HostingManifest)
                manifest.check()
                if (manifest.cover.card, manifest.cover.owner.key) != self._expected[part]:
                    raise Refused(f"the host serves another sealed {part.value}; give both the same file")
                if manifest.adapter != self._adapter:
                    raise Refused("the host's adapter, if any, is not the one that the release names")
                escrow = KeyEscrow(manifest, {manifest.cover.owner.name: nonce})
                self._proposals[part] = manifest, escrow
                attestation = self._platform.identity.sign(JOB_REPORT, escrow.offer.canonical())
                connection.send(messages.Attested(attestation))
            case messages.Approve(approval) if part in self._proposals:
                manifest, escrow = self._proposals[part]
                escrow.accept(documents.decode(approval, Approval))
                del self._proposals[part]
                self._grant(part, manifest, escrow)
                self._send_statuses()
            case messages.Withdraw():
                self._proposals.pop(part, None)
                self._unload(part)
                self._send_statuses()
            case _:
                raise _out_of_turn(message)

    def _grant(self, part: ReleasedPart, manifest: HostingManifest, escrow: KeyEscrow) -> None:
        """Takes an owner's terms. A policy that calls for another recording starts that release anew."""
        earlier, release, recorders = self._grants.get(part), self._release, manifest.recorders
        self._notice = ""
        if earlier and (
            not release or recorders == earlier.manifest.recorders or release.is_accepted_by(recorders)
        ):
            earlier.amend(manifest)
            self._apply_terms()
            return
        self._unload(part)
        self._grants[part] = Grant(part, manifest, escrow)
        if self._grants.keys() == self._expected.keys():
            self._begin_loading()

    def _begin_loading(self) -> None:
        self._release = Release(self._platform, self._begin.limits, self._grants)
        self._releases += 1

    def _status(self, part: ReleasedPart) -> messages.Status:
        model, phase = self._begin.model, self._owners_phases()[part]
        if not (grant := self._grants.get(part)):
            return messages.Status(model, phase, "", None, {}, [], self._adapter, self._notice)
        accounts, recorder = grant.accounts, self._release.recorder if self._release else []
        release = grant.manifest.digest(), accounts.terms, accounts.used()
        return messages.Status(model, phase, *release, recorder, self._adapter, self._notice)

    def _send_statuses(self) -> None:
        self._announced = self._owners_phases()
        for connection in self._connections.values():
            if connection.owns:
                connection.send(self._status(connection.owns))

    def _owners(self) -> list[PartyChannel]:
        return [each for each in self._connections.values() if each.owns]

    def _users(self) -> list[PartyChannel]:
        return [each for each in self._connections.values() if each.party and not (each.owns or each.is_over)]

    def _apply_terms(self) -> None:
        for connection in self._users():
            assert self._release
            try:
                self._release.accounts.require_admitted(connection.party)
            except Rejection as rejection:
                self._dismiss(connection, rejection)

    def _unload(self, part: ReleasedPart = ReleasedPart.MODEL) -> None:
        """Forgets the part's key, and scrubs the GPU. Any other owner's key and accounts stay."""
        self._grants.pop(part, None)
        self._scrub(f"the owner has withdrawn the {part.value}; try later")

    def _scrub(self, reason: str) -> None:
        for connection in self._users():
            self._dismiss(connection, Rejection("not released", reason))
        self._served_before += self._server.served if self._server else 0
        self._release = None
        acquire_gpu(self._platform)

    def _dismiss(self, connection: PartyChannel, rejection: Rejection) -> None:
        connection.reject(0, rejection)
        self._end(connection)

    def _end(self, connection: PartyChannel) -> None:
        connection.is_over = True
        if self._server:
            self._server.forget(connection)

    def _close(self, number: int) -> None:
        if connection := self._connections.pop(number, None):
            self._end(connection)


def _out_of_turn(message: ToTee) -> Rejection:
    advice = "run the same release of grt at both ends"
    return Rejection("link", f"the message {type(message).__name__} is out of turn; {advice}")
