"""Installs signed lists of revocations in a home, whether a user has brought them or a peer."""

from cryptography import x509

from grt.home.folder import Home
from grt_trust import identity_store
from grt_trust.attestation.policy import read_policy_file
from grt_trust.attestation.revocations import Revocations, open_revocations, store_revocations
from grt_trust.attestation.roots import own_root
from grt_trust.boot.certificates import subject_id


def install(home: Home, data: bytes) -> tuple[Revocations, bool]:
    """Stores a list by the home's own authority or one that it trusts. Returns it, and whether it is new.

    Raises TrustError for a list that is altered, older than the installed one, or by any other authority.
    """
    with home.reporting(), identity_store.locked(home.folder):
        roots = _authorities(home)
        revocations = open_revocations(data, roots.values())
        return revocations, store_revocations(home.folder, revocations, roots[revocations.authority])


def _authorities(home: Home) -> dict[str, x509.Certificate]:
    roots = (own_root(home.folder), *read_policy_file(home.folder).roots)
    return {subject_id(root): root for root in roots}
