"""The checks that a party makes of a TEE's attested offer, before it releases any key to that TEE."""

from grt.errors import TrustError, as_user_errors
from grt.sealed.manifest_summary import build_of
from grt_trust.attestation.appraisal import Claims
from grt_trust.attestation.policy import Policy
from grt_trust.jobs import documents
from grt_trust.jobs.approval import JOB_REPORT, Offer, reports_in
from grt_trust.jobs.checkpoints import Resumption
from grt_trust.jobs.manifest import BaseManifest, JobManifest
from grt_trust.os.confinement.shortfall import shortfall
from grt_trust.signed_file import open_signed


def examine_offer(
    job: BaseManifest, attestation: bytes, policy: Policy, party: str, nonce: str
) -> tuple[Claims, Offer]:
    """Returns what an attestation proves and offers, if it has this manifest and the party's nonce."""
    with as_user_errors():
        opened = open_signed(JOB_REPORT, attestation, policy)
        offer = documents.decode(opened.body, Offer)
    tee = opened.signer
    if tee.id not in job.devices:
        raise TrustError(f"the attestation is from device {tee.id}, and not the manifest's; do not go on")
    if offer.manifest != job.digest():
        raise TrustError("the attestation is of another manifest; compare yours with the host's")
    if offer.nonces.get(party) != nonce:
        advice = "run `grt job challenge`, and have the host attest again"
        raise TrustError(f"the attestation is stale: it answers no open challenge of {party}'s; {advice}")
    require_confinement(job, tee)
    return tee, offer


def require_confinement(job: BaseManifest, tee: Claims) -> None:
    missing = shortfall(tee.configuration.confinement)
    if missing and not job.allow_unconfined:
        raise TrustError(f"the TEE {missing}; the manifest must allow that, with --allow-unconfined")


def examine_offers(
    job: JobManifest, attestation: bytes, policy: Policy, party: str, nonce: str
) -> list[tuple[Claims, Offer]]:
    """Does what `examine_offer` does, for a lone TEE or for each of a cluster's, which must all be alike."""
    with as_user_errors():
        reports = reports_in(attestation) or (attestation,)
    tees = [examine_offer(job, report, policy, party, nonce) for report in reports]
    if len({tee.id for tee, _ in tees}) < len(tees):
        raise TrustError("the attestation has one device twice; have the host attest again")
    first, first_offer = tees[0]
    for tee, offer in tees:
        if offer.resumes != first_offer.resumes:
            raise TrustError(
                f"devices {first.id} and {tee.id} would not start from the same checkpoint; "
                "have the host attest again"
            )
        if build_of(tee) != build_of(first):
            raise TrustError(
                f"devices {first.id} and {tee.id} run different engines or builds of grt, which may round "
                "differently; have the hosts install the same on processors of one kind, and attest again"
            )
    return tees


def require_same_checkpoint(resumes: Resumption | None, checkpoint: str | None) -> None:
    """Checks that the TEE would resume from the checkpoint that the party named, or from none."""
    named = checkpoint.strip().lower() if checkpoint is not None else None
    if resumes and named != resumes.checkpoint:
        raise TrustError(
            f"the TEE would resume after step {resumes.step:,}, from checkpoint {resumes.checkpoint}; "
            "if you agree to that one, name its hash with --checkpoint"
        )
    if not resumes and named is not None:
        raise TrustError(
            "the TEE would start from the beginning, not from a checkpoint; have the host attest with it"
        )
