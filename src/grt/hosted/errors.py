"""The errors with which a hosting TEE turns a party away."""

from client_tee.protocol.party_messages import Cause, Rejected
from grt.errors import Error, GpuError, InputError, LinkError, Transient, TrustError
from grt_trust.os.text import printable


class NotReleased(TrustError):
    """The host's TEE does not hold the model's key: its owner has not released it, or that has expired."""


class NotAdmitted(TrustError):
    """The owner's terms do not admit this party."""


class BudgetSpent(TrustError):
    """The request would pass the budget that the owner has given this party."""


class HostChanged(TrustError):
    """The host now shows another TEE or another model than the one that was accepted."""


class HostBusy(Transient):
    """The host's TEE has no room for the request now."""


_ERRORS: dict[Cause, type[Error]] = {
    "input": InputError,
    "trust": TrustError,
    "link": LinkError,
    "gpu": GpuError,
    "bug": GpuError,  # It is the host's, and nothing that a party's own program could fix.
    "not released": NotReleased,
    "expired": NotReleased,
    "not admitted": NotAdmitted,
    "budget": BudgetSpent,
    "busy": HostBusy,
}


def error_for(rejected: Rejected) -> Error:
    return _ERRORS[rejected.cause](printable(rejected.reason))
