"""Defines `Releaser`, which carries out an owner's orders for one model or adapter at one host."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager

from cryptography import x509

from client_tee.protocol.party_messages import Status, Usage
from grt.errors import Error, InputError, LinkError, TrustError, as_user_errors
from grt.files import StrPath
from grt.home.folder import Home
from grt.hosted import owner
from grt.hosted.adapter_choice import AdapterChoice
from grt.hosted.link import TeeLink, connect
from grt.hosted.local_recorder import host_admits_local_recorder, recorder_warnings
from grt.hosted.party import HostingParty
from grt.hosted.release_report import ReleaseReport, term_changes
from grt.hosted.standing_orders import Order, StandingOrders
from grt.hosted.terms import ANYONE
from grt.inference.progress import ProgressListener
from grt.recordings.remote.endpoint import Route
from grt.sealed.adapter_file import AdapterFile, is_adapter
from grt.sealed.manifest_summary import describe_hosting, tee_lines
from grt.sealed.model_file import HostedFile
from grt_trust.attestation.appraisal import Claims, Occasion, appraise
from grt_trust.boot.certificates import Role, subject_id
from grt_trust.errors import Refused
from grt_trust.jobs.hosting import RecorderPolicy, Terms, require_adaptable
from grt_trust.jobs.manifest import AdapterCard
from grt_trust.os.text import printable

UNCONFIRMED = (
    "THE OLD TERMS MAY STILL HOLD: the TEE has not confirmed the change, and a host can withhold one"
)

_KEY_MAY_HAVE_LEFT = "the TEE may hold the key all the same, which --status shows"
_RELOADS = (
    "THE RECORDING'S SIGNER IS NO LONGER ACCEPTED, so all users are dismissed, the model is recorded again, "
    "and budgets start anew"
)


class ExposedToHost(UserWarning):
    """A warning that the host may control the recorder, from which a model hides nothing."""


class ReleaseListener(ProgressListener):
    """A receiver of a release's news. This base class issues the warnings, and ignores the rest."""

    def approving(self, description: str, risks: list[str]) -> None:
        """Receives what is about to be approved, and any warnings of it, before the key leaves."""
        for risk in risks:
            warnings.warn(risk, ExposedToHost, stacklevel=1)

    def confirmed(self) -> None:
        """Receives the TEE's word that the new terms are in force. The model may yet have to load."""

    def note(self, text: str) -> None:
        """Receives a sentence on what a watch has seen or done."""


class Releaser:
    """Making one checks the address, the file, and that the model is this home's, and connects to nothing."""

    def __init__(
        self, url: str, model: StrPath, home: Home | StrPath | None, listener: ReleaseListener | None
    ) -> None:
        self.route = Route.to_host(url)
        self._of_adapter = is_adapter(model)
        self.model = AdapterFile(model) if self._of_adapter else HostedFile(model)
        self.party = HostingParty(home)
        self.card = self.party.card_of(self.model)
        self.orders = StandingOrders(self.party.home, self.model.digest, self.route.url)
        self.listener = listener or ReleaseListener()
        self.keys_sent = 0
        self._is_change = self._is_confirmed = False

    def connect(self, allow_unconfined: bool) -> AbstractAsyncContextManager[TeeLink]:
        self.listener.stage("attesting the host's TEE")
        return connect(
            self.route,
            self.party,
            as_owner=True,
            allow_unconfined=allow_unconfined,
            of_adapter=self._of_adapter,
        )

    async def release(self, order: Order) -> ReleaseReport:
        self._check(order)
        self._is_change = bool(self.orders.devices())
        with _adding_to_errors(self._doubt), self._taking_back_if_aborted(order):
            known_devices = self.orders.replace(order)
            async with self.connect(order.allow_unconfined) as link:
                before = await link.expect(Status)
                is_known = bool(known_devices) or link.tee.id in self.orders.devices()
                self._is_change = is_known or before.terms is not None
                if link.tee.id not in known_devices:
                    self.orders.extend_to(link.tee.id, order)
                return await self.carry_out(link, before, order)

    def outcome_of_interrupt(self) -> str:
        """Says what holds if `release` was broken off just now."""
        if self._is_confirmed:
            return "THE RELEASE STANDS, and the host goes on loading; to undo it, give --withdraw"
        if self.keys_sent:
            return "THE RELEASE MAY STAND, since the key has left; see --status, or give --withdraw"
        return "no key has left, and any old terms still hold"

    async def carry_out(self, link: TeeLink, before: Status, order: Order) -> ReleaseReport:
        """Releases the key on an open link, whose first status was `before`, and waits for the model."""
        adapter = self._accept_adapter(before, order)
        recorders = RecorderPolicy.of(self.party.policy(), order.recorders)
        manifest = self.party.draft(
            self.model, link.tee.id, order.terms, recorders, order.allow_unconfined, adapter
        )
        host_admits = await host_admits_local_recorder(self.route)
        proposal = await owner.propose(link, self.party, manifest)
        changes = list(term_changes(before.terms, order.terms)) if before.terms else []
        if before.recorder and not _accepts(recorders, before.recorder):
            changes.insert(0, _RELOADS)
        elif before.terms:
            changes.append(f"the terms are {'replaced' if changes else 'the same'}, and what was used counts")
        risks = recorder_warnings(proposal.tee, recorders, manifest.cover.hidden, host_admits)
        lines = [describe_hosting(manifest, self.party.authority), *tee_lines(proposal.tee), *changes]
        self.listener.approving("\n".join(lines), risks)
        # An order that is written after this check reaches the TEE after the proposal, and so undoes it.
        if self.orders.latest(link.tee.id) != order:
            raise owner.Superseded
        self.listener.stage("waiting for the TEE to confirm")
        self.keys_sent += 1
        status = await owner.approve(link, self.party, proposal)
        self._is_confirmed = True
        self.listener.confirmed()
        self.listener.stage("the host is recording and loading the model")
        status = await owner.until_loaded(link, status)
        if status.phase == "expired":
            raise TrustError(
                "the terms are in force, but by the TEE's clock they have expired; compare the host's clock "
                "with this one, and give a later expiry"
            )
        return self._report(proposal.tee, status, changes, risks)

    async def status(self, allow_unconfined: bool) -> ReleaseReport:
        async with self.connect(allow_unconfined) as link:
            status = await link.expect(Status)
        self._require_same_model(status)
        risks = [printable(status.notice)] if status.notice else []
        if status.recorder and not _accepts(RecorderPolicy.of(self.party.policy()), status.recorder):
            risks.append("THIS HOME NO LONGER ACCEPTS THE RECORDING'S SIGNER; release again to replace it")
        if status.terms and link.tee.id in self.orders.devices():
            latest = self.orders.latest(link.tee.id)
            if not latest or latest.terms != status.terms:
                risks.append("THESE ARE NOT THE LATEST TERMS that this home has given; repeat that command")
        return self._report(link.tee, status, [], risks)

    async def withdraw(self) -> ReleaseReport:
        with _adding_to_errors(lambda: UNCONFIRMED):
            known_devices = self.orders.replace(None)
            async with self.connect(allow_unconfined=True) as link:  # No secret leaves.
                before = await link.expect(Status)
                if link.tee.id not in known_devices:
                    self.orders.extend_to(link.tee.id, None)
                self._require_same_model(before)
                self.listener.stage("waiting for the TEE to confirm")
                await owner.withdraw(link)
        changes = (
            list(term_changes(before.terms, Terms({}, None, before.terms.expires))) if before.terms else []
        )
        risks = []
        if not before.terms:
            risks.append(
                "THIS TEE HELD NO KEY, as after a restart or a withdrawal; if the host has kept an earlier "
                "TEE running, the old terms still hold there"
            )
        return self._report(
            link.tee,
            Status(before.model, "waiting", "", None, before.used, [], before.adapter),
            changes,
            risks,
        )

    def _doubt(self) -> str:
        if self._is_confirmed:
            return ""
        if self._is_change:
            return UNCONFIRMED
        return _KEY_MAY_HAVE_LEFT if self.keys_sent else ""

    @contextlib.contextmanager
    def _taking_back_if_aborted(self, order: Order) -> Iterator[None]:
        """A watch must not carry out what the owner has broken off, but must what the host has thwarted."""
        earlier = self.orders.snapshot()
        try:
            yield
        except BaseException as error:
            if not (self.keys_sent or isinstance(error, LinkError | TrustError)):
                self.orders.take_back(order, earlier)
            raise

    def _check(self, order: Order) -> None:
        terms, policy = order.terms, self.party.policy()
        budgets = [terms.anyone, *(user.budget for user in terms.users.values())]
        if not self.card.batching and any(each is not None and each.tokens is not None for each in budgets):
            raise InputError("this is no language model, so tokens would limit nothing; limit its requests")
        if order.adapter and self._of_adapter:
            raise InputError("--adapter-owner and --adapter-digest are for the model's owner; leave them out")
        if order.adapter:
            with as_user_errors():
                require_adaptable(self.card)
        if not (policy.recorders.roots and policy.recorders.measurements):
            raise InputError("this home's policy accepts no recorder; trust one with `grt trust add`")
        if revoked := policy.denied_ids.intersection(order.recorders):
            raise InputError(f"the recorder {min(revoked)} is revoked in this home's policy; name another")

    def _require_same_model(self, status: Status) -> None:
        if status.model != self.card.digest():
            raise TrustError("the host serves another sealed model; give both the same file")
        if self._of_adapter and status.adapter != self.model.card:
            raise TrustError("the host serves another sealed adapter; give both the same file")

    def _accept_adapter(self, status: Status, order: Order) -> AdapterCard | None:
        """Returns the adapter that the host would serve the model with, if the order allows that."""
        self._require_same_model(status)
        if not self._of_adapter:
            (order.adapter or AdapterChoice()).require(status.adapter)
            if status.adapter:
                self.party.require_known(status.adapter.owner, "adapter")
        return status.adapter

    def _report(self, tee: Claims, status: Status, changes: list[str], risks: list[str]) -> ReleaseReport:
        terms = status.terms or Terms({})
        used = {name: Usage() for name in [*terms.users, *([] if terms.anyone is None else [ANYONE])]}
        used |= {name or ANYONE: usage for name, usage in status.used.items()}
        recorder = (
            subject_id(x509.load_der_x509_certificate(status.recorder[-1])) if status.recorder else None
        )
        manifest = status.manifest or None
        return ReleaseReport(
            status.model,
            tee,
            status.phase,
            manifest,
            status.terms,
            used,
            recorder,
            changes,
            risks,
            status.adapter,
            self._of_adapter,
        )


def _accepts(recorders: RecorderPolicy, chain: list[bytes]) -> bool:
    certificates = list(map(x509.load_der_x509_certificate, chain))
    try:
        appraise(certificates, Role.RECORDER_SIGNING, recorders.as_policy(), Occasion.REPLAY)
    except Refused:
        return False
    return True


@contextlib.contextmanager
def _adding_to_errors(doubt: Callable[[], str]) -> Iterator[None]:
    """Adds to an error what it leaves in doubt, and keeps its class and so its exit code."""
    try:
        yield
    except Error as error:
        if text := doubt():
            error.args = (f"{error}; {text}",)
        raise
