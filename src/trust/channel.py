"""Mutual TLS 1.3 between a device and a recorder, carrying whole messages, with no I/O.

The caller moves the ciphertext: `feed` what arrives, and after every `feed` or `send`, failed or not,
carry away what `drain` gives. A failure is final. The end of the stream is not authenticated, so the
messages themselves must say when a conversation is complete.
"""

import os
import ssl
from typing import Any, NoReturn

from trust.errors import ChannelBroken, Refused
from trust.framing import MAX_FRAME, FrameReader, frame

PROTOCOL = "grt/1"

_RECORD_SIZE = 16 << 10

_UNKNOWN_AUTHORITY = "its certificate comes from an unknown authority"
_OUT_OF_DATE = "its certificate has expired or is not valid yet"

# OpenSSL's X509_V_ERR codes, for a certificate that this side refused.
_VERDICTS = dict.fromkeys((2, 18, 19, 20, 21), _UNKNOWN_AUTHORITY) | dict.fromkeys((9, 10), _OUT_OF_DATE)
_MISSING_PROOFS = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it showed no certificate",
    "BAD_SIGNATURE": "it does not hold its certificate's key",
}
# How the peer says that it refused this side's certificate.
_ALERTS = {
    "UNKNOWN_CA": _UNKNOWN_AUTHORITY,
    "CERTIFICATE_EXPIRED": _OUT_OF_DATE,
    "CERTIFICATE_REQUIRED": "it showed no certificate",
    "CERTIFICATE_REVOKED": "its certificate is revoked",
    "CERTIFICATE_UNKNOWN": "its certificate was rejected",
    "BAD_CERTIFICATE": "its certificate was rejected",
    "UNSUPPORTED_CERTIFICATE": "its certificate is for another purpose",
    "DECRYPT_ERROR": "its certificate's signature is wrong",
}


class Endpoint:
    """One party's TLS settings, which are costly to prepare and serve any number of channels."""

    def __init__(self, key_and_chain_pem: bytes, roots_pem: str, *, server: bool) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # A recorder is known by its authority and role, at any address.
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=roots_pem)
        context.set_alpn_protocols([PROTOCOL])
        if server:
            context.num_tickets = 0  # A resumed session would show no certificates.
        # The ssl module reads keys only from a path, and this one must never reach a disk.
        with os.fdopen(os.memfd_create("identity"), "wb") as file:
            file.write(key_and_chain_pem)
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        self._context = context
        self._server = server

    def channel(self) -> "Channel":
        return Channel(self._context, server=self._server)


class Channel:
    """One end of one connection, for one thread at a time.

    A client is `established` once it trusts the server, and may learn only from the next `feed` that
    the server did not trust it.
    """

    def __init__(self, context: ssl.SSLContext, *, server: bool) -> None:
        self.established = False
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server)
        self._reader = FrameReader(MAX_FRAME)
        self._unsent: list[bytes] = []
        self._failure: Refused | ChannelBroken | None = None
        self.feed(b"")

    def feed(self, ciphertext: bytes) -> list[bytes]:
        """Take bytes from the peer, and return the messages that they complete."""
        if self._failure:
            raise self._failure
        self._incoming.write(ciphertext)
        messages = []
        try:
            if not self.established:
                self._shake_hands()
            while self._incoming.pending or self._tls.pending():
                plaintext = self._tls.read(_RECORD_SIZE)
                if not plaintext:
                    self._fail(_broken("the peer closed it"))
                messages += self._reader.feed(plaintext)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._fail(_explain(error, self._tls.server_side))
        except ValueError as error:
            self._fail(_broken(str(error)))
        return messages

    def send(self, message: bytes) -> None:
        """Queue a message. It leaves with the first `drain` after the peer is authenticated."""
        if self._failure:
            raise self._failure
        try:
            self._unsent.append(frame(message))
        except ValueError as error:
            self._fail(_broken(str(error)))

    def drain(self) -> bytes:
        """The bytes to carry to the peer; after a failure, the alert that tells it why."""
        if self.established and self._unsent:
            # Encrypting only now lets small messages share a record.
            rest = memoryview(b"".join(self._unsent))
            self._unsent.clear()
            while rest:
                rest = rest[self._tls.write(rest) :]
        return self._outgoing.read()

    def peer_chain(self) -> list[bytes]:
        """The peer's verified certificates in DER, from its own to the trusted root."""
        if not self.established:
            raise RuntimeError("the peer is unknown until the channel is established")
        tls: Any = self._tls
        if hasattr(tls, "get_verified_chain"):  # Public from Python 3.13.
            return list(tls.get_verified_chain())
        return [ssl.PEM_cert_to_DER_cert(link.public_bytes()) for link in tls._sslobj.get_verified_chain()]

    def _shake_hands(self) -> None:
        self._tls.do_handshake()
        if self._tls.selected_alpn_protocol() != PROTOCOL:
            self._fail(
                ChannelBroken(f"the peer does not speak {PROTOCOL}; run the same release of grt at both ends")
            )
        self.established = True

    def _fail(self, failure: Refused | ChannelBroken) -> NoReturn:
        self._failure = failure
        self._unsent.clear()
        raise failure


def _explain(error: ssl.SSLError, server: bool) -> Refused | ChannelBroken:
    reason = error.reason or "TLS_ERROR"
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = _VERDICTS.get(error.verify_code, f"its certificate is unfit ({error.verify_message})")
        return _refusal(cause, of_device=server)
    if reason in _MISSING_PROOFS:
        return _refusal(_MISSING_PROOFS[reason], of_device=server)
    if (alert := reason.partition("_ALERT_")[2]) in _ALERTS:
        return _refusal(_ALERTS[alert], of_device=not server)
    return _broken(reason.lower().replace("_", " "))


def _refusal(cause: str, *, of_device: bool) -> Refused:
    if of_device:
        return Refused(
            f"the recorder does not trust this device: {cause}; "
            "run `grt trust export` on the device and give the result to `grt trust add` on the recorder"
        )
    return Refused(
        f"the recorder is not trusted by this device: {cause}; "
        "run `grt trust export` on the recorder and give the result to `grt trust add` on the device"
    )


def _broken(cause: str) -> ChannelBroken:
    return ChannelBroken(f"the secure channel broke: {cause}; check the link and try again")
