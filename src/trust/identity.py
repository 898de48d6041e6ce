"""The parties of a home: a development authority, a recorder and one device.

`trust.channel` is imported on first use, since a replay needs no TLS and should not wait for it to load.
"""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from trust import store
from trust.certificates import UNUSABLE, Credential, Role, is_issued_by, issue, subject_id
from trust.errors import Refused
from trust.keys import SECRET_SIZE, derive_key
from trust.policy import Policy
from trust.roots import Roots, add_root, export_root, load_roots

if TYPE_CHECKING:
    from trust.channel import Channel, Endpoint

__all__ = ["Device", "Recorder", "Roots", "add_root", "device_id", "export_root", "provision"]


def provision(folder: Path, sku: str) -> bool:
    """Give `folder` an identity unless it has one, and say whether it had none. Processes may race."""
    secret = os.urandom(SECRET_SIZE)
    authority = issue(Role.AUTHORITY, Ed25519PrivateKey.generate(), None)
    tls = issue(Role.RECORDER_TLS, Ed25519PrivateKey.generate(), authority)
    signer = issue(Role.RECORDER_SIGNING, Ed25519PrivateKey.generate(), authority)
    device = issue(Role.DEVICE, derive_key(secret), authority)
    files = {
        store.OWN_ROOT: authority.certificate_pem,
        store.AUTHORITY_KEY: authority.key_pem,
        store.RECORDER_TLS_KEY: tls.key_pem,
        store.RECORDER_TLS_CERTIFICATE: tls.certificate_pem,
        store.RECORDER_SIGNING_KEY: signer.key_pem,
        store.RECORDER_SIGNING_CERTIFICATE: signer.certificate_pem,
        store.DEVICE_CERTIFICATE: device.certificate_pem,
        store.FUSED_SECRET: secret,
        store.FUSED_SKU: f"{sku}\n".encode(),
    }
    return store.install(folder, files)


class Device:
    """The TEE's identity. Loading it reads all that it will need, and no other party's secret."""

    def __init__(self, credential: Credential, sku: str, roots: Roots) -> None:
        self._credential = credential
        self.id = subject_id(credential.certificate)
        self.sku = sku
        self.roots = roots
        self.policy = Policy(roots)

    @classmethod
    def load(cls, folder: Path) -> Device:
        store.check_version(folder)
        roots = load_roots(folder)
        key = derive_key(store.read(folder, store.FUSED_SECRET))
        return cls(_certified(folder, key, store.DEVICE_CERTIFICATE, roots), store.read_sku(folder), roots)

    def channel(self) -> Channel:
        """A new channel to a recorder, with its first flight ready to drain."""
        return self._endpoint.channel()

    @cached_property
    def _endpoint(self) -> Endpoint:
        from trust.channel import Endpoint

        # The fused key only certifies. The key that meets the network dies with the process.
        tls = issue(Role.DEVICE_TLS, Ed25519PrivateKey.generate(), self._credential)
        chain = tls.key_pem + tls.certificate_pem + self._credential.certificate_pem
        return Endpoint(chain, _as_pem(self.roots), server=False)


class Recorder:
    """The cloud's identity. It follows the home's roots, so that enrolling a device needs no restart."""

    def __init__(self, folder: Path, tls: Credential, signer: Credential) -> None:
        self._folder = folder
        self._tls = tls
        self._endpoint: Endpoint | None = None
        self._added_roots = store.added_roots(folder)
        self.roots = load_roots(folder)
        self.signer = signer

    @classmethod
    def load(cls, folder: Path) -> Recorder:
        store.check_version(folder)
        roots = load_roots(folder)
        tls_key = _load_key(folder, store.RECORDER_TLS_KEY)
        signing_key = _load_key(folder, store.RECORDER_SIGNING_KEY)
        return cls(
            folder,
            _certified(folder, tls_key, store.RECORDER_TLS_CERTIFICATE, roots),
            _certified(folder, signing_key, store.RECORDER_SIGNING_CERTIFICATE, roots),
        )

    def channel(self) -> Channel:
        """A new channel that awaits a device. Malformed if a damaged root has appeared in the home."""
        from trust.channel import Endpoint

        added_roots = store.added_roots(self._folder)
        if self._endpoint is None or added_roots != self._added_roots:
            self.roots = load_roots(self._folder)
            chain = self._tls.key_pem + self._tls.certificate_pem
            self._endpoint = Endpoint(chain, _as_pem(self.roots), server=True)
            self._added_roots = added_roots
        return self._endpoint.channel()


def device_id(channel: Channel) -> str:
    """The id of the device at the other end of a recorder's established channel."""
    # Only the certificate just below the root is the authority's word. The device made the rest.
    chain = channel.peer_chain()
    try:
        return subject_id(x509.load_der_x509_certificate(chain[-2]))
    except (IndexError, *UNUSABLE) as error:
        raise Refused(
            "the recorder does not trust this device: its certificate is not a device's; "
            "provision it with `grt init`"
        ) from error


def _as_pem(roots: Roots) -> str:
    return b"".join(root.public_bytes(Encoding.PEM) for root in roots).decode()


def _load_key(folder: Path, name: str) -> Ed25519PrivateKey:
    try:
        key = load_pem_private_key(store.read(folder, name), password=None)
    except UNUSABLE as error:
        raise store.damaged(folder, f"{name} holds no key") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise store.damaged(folder, f"{name} holds no Ed25519 key")
    return key


def _certified(folder: Path, key: Ed25519PrivateKey, name: str, roots: Roots) -> Credential:
    try:
        certificate = x509.load_pem_x509_certificate(store.read(folder, name))
        matches = certificate.public_key() == key.public_key()
    except UNUSABLE as error:
        raise store.damaged(folder, f"{name} holds no certificate") from error
    if not matches:
        raise store.damaged(folder, f"{name} and its secret do not match")
    if not any(is_issued_by(certificate, root) for root in roots):
        raise store.damaged(folder, f"{name} is not signed by a trusted root")
    return Credential(key, certificate)
