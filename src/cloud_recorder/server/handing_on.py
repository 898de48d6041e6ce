"""How a recorder or a host hands on signed lists of revocations: in the WebSocket, but outside its TLS.

The client's upgrade request says which lists it holds, and the server sends each newer one as a text message.
So a list arrives before the handshake that it may decide, and costs no round trip.
"""

import re
from collections.abc import Iterable, Mapping

from grt_trust.attestation.revocations import Revocations

HEADER = "Grt-Revocations"
MAX_AUTHORITIES = 64  # in the header, which then stays under the 4 KiB that gateways allow

_ENTRY = re.compile(r"\s*([0-9a-f]{40})=([0-9]{1,16})\s*")


def request_headers(held: Mapping[str, int]) -> dict[str, str]:
    """Takes the number of each authority's list, or 0 for none, with the most important first."""
    entries = sorted(f"{authority}={number}" for authority, number in list(held.items())[:MAX_AUTHORITIES])
    return {HEADER: ",".join(entries)} if entries else {}


class Subscription:
    """The lists that one client has asked for. An entry that is unreadable asks for nothing."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        entries = map(_ENTRY.fullmatch, headers.get(HEADER, "").split(",")[:MAX_AUTHORITIES])
        self._held = {entry[1]: int(entry[2]) for entry in entries if entry}

    def due(self, lists: Iterable[Revocations]) -> list[bytes]:
        """Returns those of the lists that the client lacks, and counts them as sent."""
        newer = [each for each in lists if each.number > self._held.get(each.authority, each.number)]
        self._held |= {each.authority: each.number for each in newer}
        return [each.canonical() for each in newer]
