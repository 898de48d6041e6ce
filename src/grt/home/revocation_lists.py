"""Installs signed lists of revocations in a home, whether a user has brought them or a peer.

`cloud_recorder.server.handing_on` says how they travel.
"""

import logging
import os
import time

from cryptography import x509

from grt.errors import Error, TrustError
from grt.home import revocation_changes
from grt.home.folder import Home
from grt_trust import identity_store
from grt_trust.attestation.policy import Policy, load_policy, read_policy_file
from grt_trust.attestation.revocations import Revocations, open_revocations, store_revocations
from grt_trust.attestation.roots import own_root
from grt_trust.boot.certificates import subject_id
from grt_trust.boot.identity_files import MAX_REVOCATIONS_SIZE

MAX_LISTS_IN_A_MINUTE = 100  # that are examined of one connection

_log = logging.getLogger(__name__)


def install(home: Home, data: bytes) -> tuple[Revocations, bool]:
    """Stores a list by the home's own authority or one that it trusts. Returns it, and whether it is new.

    Raises TrustError for a list that is altered, older than the installed one, or by any other authority.
    """
    with home.reporting(), identity_store.locked(home.folder):
        roots = _authorities(home)
        revocations = open_revocations(data, roots.values())
        return revocations, store_revocations(home.folder, revocations, roots[revocations.authority])


def read_policy(home: Home) -> Policy:
    """Returns the home's policy as it is now, with any lists that the home could not store."""
    with home.reporting():
        return load_policy(home.folder).with_any_newer(revocation_changes.in_memory(home))


class FollowedPolicy:
    """A home's policy for one who asks often. It is read again only once it or a list has changed."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._last: tuple[object, Policy] | None = None  # one value, since several threads may ask

    def now(self) -> Policy:
        home = self._home
        edited = revocation_changes.stamp_of(home.folder / identity_store.POLICY)
        stamps = edited, revocation_changes.stamps(home), revocation_changes.in_memory(home)
        if not (last := self._last) or last[0] != stamps:
            self._last = last = stamps, read_policy(home)
        return last[1]


class ListReceiver:
    """Takes the lists that the server of one connection hands on."""

    def __init__(self, home: Home) -> None:
        self.policy = FollowedPolicy(home)
        self._home = home
        self._minute_began, self._examined = time.monotonic(), 0

    def held(self) -> dict[str, int]:
        """Returns the number of each trusted authority's list, or 0 if the home has none.

        An authority whose key is here is left out: nobody has a newer list, and its id names this machine.
        """
        policy, folder = self.policy.now(), self._home.folder
        held = dict.fromkeys(map(subject_id, policy.roots), 0)
        held |= {each.authority: each.number for each in policy.revocations}
        if os.path.lexists(folder / identity_store.AUTHORITY_KEY):
            with self._home.reporting():
                held.pop(subject_id(own_root(folder)), None)
        return held

    def take(self, data: bytes) -> None:
        """Keeps a newer list of a trusted authority, in memory if need be. Anything else changes nothing."""
        if time.monotonic() > self._minute_began + 60:
            self._minute_began, self._examined = time.monotonic(), 0
        self._examined += 1
        if self._examined > MAX_LISTS_IN_A_MINUTE or len(data) > MAX_REVOCATIONS_SIZE:
            return
        try:
            policy = self.policy.now()
        except Error:  # Whoever next judges by the policy reports that.
            return
        if policy.with_any_newer([data]) is not policy:
            try:
                install(self._home, data)
            except Error as error:
                listed = open_revocations(data, policy.roots)
                if not isinstance(
                    error, TrustError
                ):  # Otherwise another process has just stored a newer one.
                    _log.warning(
                        "list %d of revocations holds only in this process: %s", listed.number, error
                    )
                revocation_changes.keep_in_memory(self._home, listed.authority, listed.number, data)


def _authorities(home: Home) -> dict[str, x509.Certificate]:
    roots = (own_root(home.folder), *read_policy_file(home.folder).roots)
    return {subject_id(root): root for root in roots}
