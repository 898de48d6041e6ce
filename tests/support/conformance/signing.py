"""Signs whatever it is given, under test keys that are the same every time and protect nothing."""

import functools
import hashlib
import struct
from dataclasses import dataclass, field, replace

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from client_tee.protocol.provisioning import encode_record
from grt_trust.attestation.authority import sign_endorsement
from grt_trust.attestation.policy import ENDORSED, Peers, Policy
from grt_trust.attestation.revocations import Revocations
from grt_trust.boot import dice, endorsement
from grt_trust.boot.certificates import Role, issue, subject_id
from grt_trust.boot.generations import generation_key
from grt_trust.boot.keys import derive_key
from grt_trust.boot.measurement import CodeHashes
from grt_trust.device_bound import SealingKeys
from grt_trust.os.compression import deflate

DEVICE = "d" * 40
NOW = 1_800_000_000  # in January 2027
DAY = 86_400
SEALING_SECRET = hashlib.sha256(b"the vectors' sealing secret").digest()
CODE = CodeHashes("recorder", b"b" * 64, b"m" * 64)
BOOT_LAYER = dice.DiceInputs(CODE.boot, b"grt boot layer", bytes(64), dice.BootMode.NORMAL)
MAIN_LAYER = BOOT_LAYER._replace(code=CODE.main, config=b'{"version":"1.2"}')


@functools.cache
def key(name):
    return derive_key(name.encode())


AUTHORITY = issue(Role.AUTHORITY, key("authority"), None)
STRANGER = issue(Role.AUTHORITY, key("stranger"), None)
ENDORSEMENT = sign_endorsement(AUTHORITY, ("0" * 64, CODE.measurement))


def redated(certificate, signer, start, end):
    old = certificate
    fields = old.issuer, old.subject, old.public_key(), old.serial_number, start, end, list(old.extensions)
    return x509.CertificateBuilder(*fields).sign(signer, None)


@dataclass(frozen=True)
class Signer:
    """A recorder's chain, leaf first, with the key of each certificate and then the authority's."""

    chain: tuple
    keys: tuple = field(repr=False)

    def replacing(self, place, certificate):
        encoded = certificate if isinstance(certificate, bytes) else certificate.public_bytes(Encoding.DER)
        return replace(self, chain=(*self.chain[:place], encoded, *self.chain[place + 1 :]))

    def redated(self, place, start, end):
        certificate = x509.load_der_x509_certificate(self.chain[place])
        return self.replacing(place, redated(certificate, self.keys[place + 1], start, end))

    def rewritten(self, place, change):
        """Signs a certificate again after `change` has altered the DER of its signed part."""
        part = change(x509.load_der_x509_certificate(self.chain[place]).tbs_certificate_bytes)
        signature = bytes.fromhex("300506032b6570034100") + self.keys[place + 1].sign(part)
        return self.replacing(place, der(0x30, part + signature))

    @property
    def encoded_chain(self):
        return b"".join(struct.pack("<H", len(each)) + each for each in self.chain)

    def sign(self, body, version=2, frame=None, chain=None):
        chain = self.encoded_chain if chain is None else chain
        header = b"GRT-REC\n" + struct.pack("<II", version, len(chain))
        return self.sign_raw(header + chain + (deflate(body) if frame is None else frame))

    def sign_raw(self, signed):
        return signed + self.keys[0].sign(signed)


def der(tag, contents):
    size = len(contents)
    width = (size.bit_length() + 7) // 8
    return bytes([tag, size] if size < 0x80 else [tag, 0x80 + width, *size.to_bytes(width)]) + contents


def signer(
    boot=BOOT_LAYER,
    main=MAIN_LAYER,
    update=ENDORSEMENT.encode(),  # noqa: B008 (bytes cannot change)
    authority=AUTHORITY,
    machine=Role.RECORDER,
    leaf=Role.RECORDER_SIGNING,
    leaf_key="leaf",
):
    credentials = [authority, issue(machine, key("recorder"), authority)]
    for secret, layer in ((b"boot", boot), (b"main", main)):
        if layer is None:
            credentials.append(issue(Role.LAYER, derive_key(secret), credentials[-1]))
        else:
            credentials.append(dice.certify(credentials[-1], dice.Cdis(secret, b""), layer))
    value = x509.UnrecognizedExtension(endorsement.OID, update or b"")
    extensions = [] if update is None else [x509.Extension(endorsement.OID, False, value)]
    credentials.append(issue(leaf, key(leaf_key), credentials[-1], extensions))
    chain = tuple(each.certificate.public_bytes(Encoding.DER) for each in credentials[:0:-1])
    return Signer(chain, tuple(each.key for each in reversed(credentials)))


HONEST = signer()


@functools.cache
def sealing_keys(generation=0):
    return SealingKeys(SEALING_SECRET, generation, generation_key(b"boot", generation) if generation else b"")


def revocations(ids=(), code=(), issued=NOW, authority=AUTHORITY):
    """Returns a list without a signature, which is checked before a record is made."""
    fields = {"version": 1, "number": 1, "issued": issued, "ids": tuple(ids), "measurements": tuple(code)}
    return Revocations(authority=subject_id(authority.certificate), **fields)


def provisioning(
    sku="g71-mp8",
    now=NOW,
    roots=(AUTHORITY.certificate,),
    minimum="1.2",
    accepted=(ENDORSED,),
    denied_ids=(),
    denied_code=(),
    lists=(),
    max_days=None,
    keys=SealingKeys(SEALING_SECRET),  # noqa: B008 (a tuple cannot change)
):
    recorders = Peers(tuple(roots), minimum, frozenset(accepted), max_revocation_age_days_at_replay=max_days)
    denied = frozenset(denied_ids), frozenset(denied_code)
    return encode_record(
        DEVICE, sku, now, keys, Policy(Peers(()), recorders, *denied, revocations=tuple(lists))
    )


def as_version_1(record, dates=(0, 1 << 33)):
    """Returns a record without what version 2 has added, and with each root's dates."""
    items = [1, *msgspec.msgpack.decode(record)[1:12]]
    items[6] = [[*root[:2], *dates] for root in items[6]]
    return msgspec.msgpack.encode(items)
