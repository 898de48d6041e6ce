"""Carries whole messages between a device and a recorder or a party over TLS 1.3, and does no I/O itself.

The caller moves the ciphertext: `feed` what arrives, and after every `feed` or `send`, failed or not,
transmit what `drain` returns. A failure is final. The end of the stream is not authenticated, so the
messages themselves must say when a conversation is complete.

The TLS key is the attested key, so the handshake itself proves that the evidence is fresh. No message
passes in either direction until the policy has accepted the peer.

The device is always TLS's client. A party shows only a key that it has made for the connection, and says who
it is once it trusts the device, so that the host which relays the channel cannot find that out.
"""

import os
import ssl
from typing import Any, NoReturn

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust.attestation.appraisal import OUT_OF_DATE, RENEW, Claims, appraise
from grt_trust.attestation.policy import Policy
from grt_trust.boot.certificates import UNUSABLE, Credential, Role, public_key
from grt_trust.errors import ChannelBroken, Oversized, Refused
from grt_trust.os.framing import MAX_FRAME, FrameReader, frame
from grt_trust.os.memory_files import memory_file

PROTOCOL = "grt/1"
HOSTING_PROTOCOL = "grt-hosting/1"

_RECORD_SIZE = 16 << 10

_DEVICE_REFUSED = "the recorder does not trust this device"
_RECORDER_REFUSED = "the recorder is not trusted by this device"
_HOST_REFUSED = "the host's TEE is not trusted here"
_UNKNOWN_AUTHORITY = "its certificate comes from an unknown authority"

# OpenSSL's X509_V_ERR codes, for a certificate that this side refused.
_VERIFY_ERRORS = dict.fromkeys((2, 18, 19, 20, 21), _UNKNOWN_AUTHORITY) | dict.fromkeys((9, 10), OUT_OF_DATE)
_MISSING_PROOFS = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it showed no certificate",
    "BAD_SIGNATURE": "it does not hold its certificate's key",
}
# How the peer says that it refused this side's certificate.
_ALERTS = {
    "UNKNOWN_CA": _UNKNOWN_AUTHORITY,
    "CERTIFICATE_EXPIRED": OUT_OF_DATE,
    "CERTIFICATE_REQUIRED": "it showed no certificate",
    "CERTIFICATE_REVOKED": "its certificate is revoked",
    "CERTIFICATE_UNKNOWN": "its certificate was rejected",
    "BAD_CERTIFICATE": "its certificate was rejected",
    "UNSUPPORTED_CERTIFICATE": "its certificate is for another purpose",
    "DECRYPT_ERROR": "its certificate's signature is wrong",
}


class Endpoint:
    """One end's TLS settings, which are costly to prepare and serve any number of channels.

    With `hosting`, the server is a party to a hosted model, and not a recorder.
    """

    def __init__(
        self, credential: Credential, policy: Policy, *, server: bool, hosting: bool = False
    ) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # A recorder is known by its authority and role, at any address.
        context.verify_mode = ssl.CERT_NONE if hosting and not server else ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        for root in policy.peers("device" if server else "recorder").roots:
            context.load_verify_locations(cadata=root.public_bytes(Encoding.DER))
        context.set_alpn_protocols([HOSTING_PROTOCOL if hosting else PROTOCOL])
        if server:
            context.num_tickets = 0  # A resumed session would show no certificates.
        # The ssl module reads keys only from a path, and this one must never reach a disk.
        with os.fdopen(memory_file("identity"), "wb") as file:
            file.write(credential.key_pem)
            file.writelines(certificate.public_bytes(Encoding.PEM) for certificate in credential.chain)
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        self._context = context
        self._policy = policy
        self._server = server
        self._hosting = hosting

    def channel(self, limit: int = MAX_FRAME) -> "Channel":
        """Returns a new channel, which takes messages of up to `limit` bytes from the peer."""
        return Channel(self._context, self._policy, server=self._server, limit=limit, hosting=self._hosting)


class Channel:
    """One end of one connection, for one thread at a time.

    A client is `established` once it trusts the server, and may learn only from the next `feed` that
    the server did not trust it.
    """

    def __init__(
        self,
        context: ssl.SSLContext,
        policy: Policy,
        *,
        server: bool,
        limit: int = MAX_FRAME,
        hosting: bool = False,
    ) -> None:
        self.established = False
        self.party_key = ""  # in hex, at the device's end: the key that a party has proved that it holds
        self.policy = policy  # Until the handshake, it may be replaced by one with newer revocations.
        self._hosting = hosting
        self._peer: Claims | None = None
        self._rejected_peer = False  # by our own checks, so TLS itself can still send
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server)
        self._reader = FrameReader(limit)
        self._unsent: list[bytes] = []
        self._failure: Refused | ChannelBroken | None = None
        self.feed(b"")

    @property
    def peer(self) -> Claims:
        """What the peer's certificates prove about it."""
        if self._peer is None:
            raise RuntimeError("the peer is unknown until the channel is established")
        return self._peer

    def allow(self, limit: int) -> None:
        """Takes messages of up to `limit` bytes from now on."""
        self._reader.limit = limit

    def feed(self, ciphertext: bytes) -> list[bytes]:
        """Takes bytes from the peer, and returns the messages that they complete."""
        if self._failure:
            raise self._failure
        self._incoming.write(ciphertext)
        messages = []
        try:
            if not self.established:
                self._handshake()
            while self._incoming.pending or self._tls.pending():
                plaintext = self._tls.read(_RECORD_SIZE)
                if not plaintext:
                    self._fail(_broken("the peer closed it"))
                messages += self._reader.feed(plaintext)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._fail(_translate_error(error, self._tls.server_side, self._hosting))
        except ValueError as error:  # the frame is above the limit
            self._rejected_peer = True
            self._fail(Oversized(str(_broken(str(error)))))
        return messages

    def send(self, message: bytes) -> None:
        """Queues a message. It leaves with the first `drain` after the peer is authenticated."""
        if self._failure:
            raise self._failure
        try:
            self._unsent.append(frame(message))
        except ValueError as error:
            self._fail(_broken(str(error)))

    def drain(self) -> bytes:
        """Returns the bytes to transmit to the peer. After a failure, that is the alert which says why."""
        if self.established and self._unsent:
            # Encrypting only now lets small messages share a record.
            rest = memoryview(b"".join(self._unsent))
            self._unsent.clear()
            while rest:
                rest = rest[self._tls.write(rest) :]
        return self._outgoing.read()

    def send_last(self, message: bytes) -> None:
        """Sends a final message, such as the reason for a refusal, if TLS has accepted the peer.

        Unlike `send`, it works after this side has rejected the peer by its policy or for an oversized
        message.
        """
        if self._rejected_peer:
            self._tls.write(frame(message))
        elif self.established and not self._failure:
            self.send(message)

    def _peer_chain(self) -> list[bytes]:
        """Returns the peer's verified certificates in DER, from its own to the trusted root."""
        tls: Any = self._tls
        if hasattr(tls, "get_verified_chain"):  # Public from Python 3.13.
            return list(tls.get_verified_chain())
        return [
            ssl.PEM_cert_to_DER_cert(certificate.public_bytes())
            for certificate in tls._sslobj.get_verified_chain()
        ]

    def _handshake(self) -> None:
        self._tls.do_handshake()
        protocol = HOSTING_PROTOCOL if self._hosting else PROTOCOL
        if self._tls.selected_alpn_protocol() != protocol:
            self._fail(
                ChannelBroken(f"the peer does not speak {protocol}; run the same release of grt at both ends")
            )
        server = self._tls.server_side
        try:
            if self._hosting and not server:
                certificate = x509.load_der_x509_certificate(self._tls.getpeercert(binary_form=True) or b"")
                self.party_key = public_key(certificate).public_bytes_raw().hex()
            else:
                chain = [x509.load_der_x509_certificate(each) for each in self._peer_chain()[:-1]]
                self._peer = appraise(chain, Role.DEVICE_TLS if server else Role.RECORDER_TLS, self.policy)
        except (Refused, *UNUSABLE) as error:
            self._rejected_peer = True
            subject = _HOST_REFUSED if self._hosting else _DEVICE_REFUSED if server else _RECORDER_REFUSED
            self._fail(Refused(f"{subject}: {error}"))
        self.established = True

    def _fail(self, failure: Refused | ChannelBroken) -> NoReturn:
        self._failure = failure
        self._unsent.clear()
        raise failure


def _translate_error(error: ssl.SSLError, server: bool, hosting: bool) -> Refused | ChannelBroken:
    """Turns an OpenSSL error into one that says which side refused which, and what to do."""
    reason = error.reason or "TLS_ERROR"
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = _VERIFY_ERRORS.get(error.verify_code, f"its certificate is invalid ({error.verify_message})")
        return _refusal(cause, hosting, of_device=server)
    if reason in _MISSING_PROOFS:
        return _refusal(_MISSING_PROOFS[reason], hosting, of_device=server)
    if (alert := reason.partition("_ALERT_")[2]) in _ALERTS:
        return _refusal(_ALERTS[alert], hosting, of_device=not server)
    return _broken(reason.lower().replace("_", " "))


def _refusal(cause: str, hosting: bool, *, of_device: bool) -> Refused:
    if cause == OUT_OF_DATE:
        subject = _HOST_REFUSED if hosting else _DEVICE_REFUSED if of_device else _RECORDER_REFUSED
        return Refused(f"{subject}: {cause}; {RENEW}")
    if hosting:
        return Refused(
            f"{_HOST_REFUSED}: {cause}; if you trust the authority of its device, get that one's certificate "
            "(`grt trust export` prints it there), and give it to `grt trust add` here"
        )
    if of_device:
        return Refused(
            f"{_DEVICE_REFUSED}: {cause}; "
            "run `grt trust export` on the device and give the result to `grt trust add` on the recorder, "
            "whose `grt trust list` must show it under devices"
        )
    return Refused(
        f"{_RECORDER_REFUSED}: {cause}; "
        "run `grt trust export` on the recorder and give the result to `grt trust add` on the device, "
        "whose `grt trust list` must show it under recorders"
    )


def _broken(cause: str) -> ChannelBroken:
    return ChannelBroken(f"the secure channel broke: {cause}; check the link and try again")
