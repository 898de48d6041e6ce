"""The owner's messages to a hosting TEE: it releases the key, on terms that it may change, or withdraws it.

These are the steps on one open link. `releases` makes whole commands of them.
"""

import re
import secrets
from typing import NamedTuple

from client_tee.protocol.party_messages import Approve, Attested, Propose, Status, Withdraw
from grt.errors import InputError, TrustError
from grt.hosted.link import TeeLink
from grt.hosted.party import HostingParty
from grt_trust.attestation.appraisal import Claims
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import HostingManifest

_SUPERSEDED = "the owner has replaced or withdrawn this release meanwhile; see --status"
# The TEE words these as if the policy were the device's, but under a release it is the owner's.
_RECORDER_REFUSED = re.compile(
    r"the (?:recorder is not trusted by this device|recording is signed by a recorder that is not trusted "
    r"here): (?P<cause>[^;]*)"
)


class Superseded(TrustError):
    """Another command of the owner's has overtaken this one."""

    def __init__(self, message: str = _SUPERSEDED) -> None:
        super().__init__(message)


class Proposal(NamedTuple):
    """A manifest that the TEE has attested, and that awaits the owner's approval."""

    manifest: HostingManifest
    tee: Claims
    attestation: bytes
    nonce: str


async def propose(link: TeeLink, owner: HostingParty, manifest: HostingManifest) -> Proposal:
    """Has the TEE attest the manifest, which it does only if it serves that model. No key leaves."""
    if len(encoded := manifest.canonical()) > documents.MAX_SIZE:
        advice = "admit fewer users, or trust fewer authorities for recorders"
        raise InputError(f"the manifest is above {documents.MAX_SIZE >> 20} MiB; {advice}")
    nonce = secrets.token_hex(32)
    await link.send(Propose(encoded, nonce))
    attestation = (await link.expect(Attested)).attestation
    return Proposal(manifest, owner.examine_hosting(manifest, attestation, nonce), attestation, nonce)


async def approve(link: TeeLink, owner: HostingParty, proposal: Proposal) -> Status:
    """Sends the key, and returns once the TEE has confirmed that the manifest's terms are in force."""
    await link.send(Approve(owner.approve_hosting(proposal.manifest, proposal.attestation, proposal.nonce)))
    digest = proposal.manifest.digest()
    while (status := await link.expect(Status)).manifest != digest:  # It was sent before the approval came.
        pass
    return status


async def until_loaded(link: TeeLink, confirmed: Status) -> Status:
    """Takes what `approve` has returned, and waits for as long as the host records and loads the model."""
    status = confirmed
    try:
        while status.phase == "loading":
            if isinstance(message := await link.receive(), Status):
                status = message
    except TrustError as error:
        if refusal := _RECORDER_REFUSED.search(str(error)):
            raise _recorder_refused(refusal["cause"]) from None
        raise
    if status.manifest != confirmed.manifest:
        raise Superseded
    return status


async def withdraw(link: TeeLink) -> None:
    """Returns once the TEE has dismissed all users, scrubbed the GPU and forgotten the key.

    Read the link's first `Status` before this, or that of a TEE with no key would pass for the confirmation.
    """
    await link.send(Withdraw())
    while (await link.expect(Status)).phase != "waiting":
        pass


def _recorder_refused(cause: str) -> TrustError:
    if "unknown authority" in cause:
        advice = (
            "if you trust it, run `grt trust export` on the recorder, and give the result to `grt trust add` "
            "in the owner's home"
        )
    elif "requires revocations" in cause:
        advice = "give a new list from `grt trust revocations` to `grt trust add` here or on the recorder"
    else:
        advice = "check --recorder, and `grt trust list` in the owner's home"
    return TrustError(
        f"the owner's policy refuses the host's recorder: {cause}; {advice}, or have the host use another "
        "with --server"
    )
