"""The owner's side of a hosted model: it releases the key to an attested TEE, on terms that it may change."""

import secrets

from client_tee.protocol.party_messages import Approve, Attested, Propose, Status, Withdraw
from grt.errors import InputError, TrustError
from grt.hosted.link import TeeLink
from grt.hosted.party import HostingParty
from grt.sealed.model_file import HostedFile
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import RecorderPolicy, Terms


async def release(
    link: TeeLink,
    owner: HostingParty,
    model: HostedFile,
    terms: Terms,
    recorders: RecorderPolicy,
    allow_unconfined: bool,
) -> Status:
    """Has the TEE attest a new manifest, approves it, and waits until the model is loaded under it."""
    manifest, nonce = (
        owner.draft(model, link.tee.id, terms, recorders, allow_unconfined),
        secrets.token_hex(32),
    )
    if len(encoded := manifest.canonical()) > documents.MAX_SIZE:
        raise InputError(f"the manifest is above {documents.MAX_SIZE >> 20} MiB; admit fewer users")
    await link.send(Propose(encoded, nonce))
    attestation = (await link.expect(Attested)).attestation
    await link.send(Approve(owner.approve_hosting(manifest, attestation, nonce)))
    status = await link.expect(Status)
    while status.manifest != manifest.digest():  # It was sent before the approval arrived.
        status = await link.expect(Status)
    while status.phase == "loading":
        if isinstance(message := await link.receive(), Status):
            status = message
    if status.manifest != manifest.digest():
        raise TrustError("the owner has replaced or withdrawn this release meanwhile; check its terms")
    return status


async def withdraw(link: TeeLink) -> None:
    """Returns once the TEE has dismissed all users, scrubbed the GPU and forgotten the key."""
    await link.send(Withdraw())
    while (await link.expect(Status)).phase != "waiting":
        pass
