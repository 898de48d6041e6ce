"""Turns an exception in the TEE into what the host may learn of it."""

import traceback

from gpushim.messages import Blame, Failed, ProtocolError
from gpushim.shim import StrayGpuAccess
from gpuspec.hardware import HardwareFailure
from grt_trust.errors import ChannelBroken, Malformed, Refused
from grt_trust.os import process_limits
from replayer.interpreter import Divergence

_BLAME: dict[type[Exception], Blame] = {
    Malformed: "input",
    Refused: "trust",
    ChannelBroken: "link",
    Divergence: "gpu",
    StrayGpuAccess: "gpu",
    HardwareFailure: "gpu",
}


def explain(error: Exception) -> Failed:
    """Describes an exception for the host. One that nothing here expects is reported as a bug."""
    if isinstance(error, ProtocolError):
        return Failed("link", f"the recorder sent {error}; run the same release of grt at both ends")
    for kind, blame in _BLAME.items():
        if isinstance(error, kind):
            return Failed(blame, str(error), retry_after=0 if kind is ChannelBroken else None)
    if reason := process_limits.explain_shortage(error):
        return Failed("input", f"in the TEE, {reason}")
    return Failed("bug", "".join(traceback.format_exception(error)))


def explain_without_secrets(error: Exception, subject: str, advice: str) -> Failed:
    """Describes an exception without the details of a fault or a bug, which could reveal a secret."""
    cause = explain(error)
    if isinstance(error, HardwareFailure):
        return Failed("gpu", f"{subject}'s GPU failed or ran out of memory; check it, and {advice}")
    if cause.blame in ("bug", "gpu"):
        return Failed(cause.blame, f"{subject} failed with {type(error).__name__}; {advice}")
    return cause
