"""Defines `AdapterChoice`, by which a model's owner or a user says which adapter it accepts on the model."""

from grt.errors import TrustError
from grt.hosted.digests import parse_digest
from grt.hosted.party import HostingParty
from grt_trust.jobs.documents import DocumentPart
from grt_trust.jobs.manifest import AdapterCard, PartyKey


class AdapterChoice(DocumentPart, frozen=True):
    """With neither field, it accepts only a model that has no adapter."""

    owner: PartyKey | None = None
    digest: str = ""  # the start of the card's

    @classmethod
    def of(cls, party: HostingParty, owner: str | None, digest: str | None) -> "AdapterChoice":
        """Takes the values of --adapter-owner and --adapter-digest."""
        return cls(None if owner is None else party.named(owner), parse_digest(digest, "adapter") or "")

    def __bool__(self) -> bool:
        return bool(self.owner or self.digest)

    def require(self, adapter: AdapterCard | None) -> None:
        """Raises TrustError unless this is the adapter that was chosen, or none was chosen and it is None."""
        if not adapter:
            if self:
                raise TrustError("the host serves the model with no adapter; have it started with --adapter")
            return
        name, digest = adapter.owner.name, adapter.digest()
        served = f"the host serves the model with {name}'s adapter {digest[:16]}"
        if not self:
            raise TrustError(f"{served}; to accept that, give --adapter-owner {name}")
        if self.owner not in (None, adapter.owner) or not digest.startswith(self.digest):
            raise TrustError(f"{served}, whose owner's key or digest is not as you ask; check its address")
