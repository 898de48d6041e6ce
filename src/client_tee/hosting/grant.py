"""Defines `Grant`, which is what one owner has released to a hosting TEE."""

from enum import Enum

from client_tee.hosting.accounts import Accounts
from grt_trust.jobs.approval import KeyEscrow
from grt_trust.jobs.hosting import HostingManifest


class ReleasedPart(Enum):
    """A sealed file that an owner releases. One party may own both, and then releases each on its own."""

    MODEL = "model"
    ADAPTER = "adapter"


class Grant:
    """A key and its terms. What was used counts while the key is held, whatever another owner does."""

    def __init__(self, part: ReleasedPart, manifest: HostingManifest, escrow: KeyEscrow) -> None:
        self.manifest = manifest
        self.escrow = escrow
        self.accounts = Accounts(manifest.terms, part.value)

    def amend(self, manifest: HostingManifest) -> None:
        self.manifest = manifest
        self.accounts.change(manifest.terms)
