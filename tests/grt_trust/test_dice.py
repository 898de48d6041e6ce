import hashlib
import hmac

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust.boot import dice
from grt_trust.boot.certificates import Role, issue, subject_id
from grt_trust.boot.dice import BootMode, Cdis, DiceInputs
from grt_trust.boot.keys import derive_key

START = Cdis(b"a" * 32, b"s" * 32)
INPUTS = DiceInputs(b"c" * 64, b"a descriptor", b"u" * 64, BootMode.NORMAL, hidden=b"h" * 64)


def seeded(seed, size):
    """The bytes that google/open-dice's tests make from a word."""
    state = hashlib.sha512(seed.encode()).digest()
    counter = int.from_bytes(state[:8], "little")
    blocks = (hashlib.sha512((counter + n).to_bytes(8, "little") + state[8:]).digest() for n in range(2))
    return b"".join(blocks)[:size]


ZEROS = bytes(64)
SEEDED = Cdis(seeded("cdi_attest", 32), seeded("cdi_seal", 32))
CODE, AUTHORITY = seeded("code_hash", 64), seeded("authority_hash", 64)
# From that project: both CDIs, the issuer's and the subject's id, and the SHA-256 of the certificate.
KNOWN_ANSWERS = {
    "zeros": (
        Cdis(bytes(32), bytes(32)),
        DiceInputs(ZEROS, ZEROS, ZEROS, BootMode(0), False),
        [
            "fbfc679771342eeacb908659ce49d6b63b4535da2c51433d7f04efa6319e0c19",
            "8ff8b22571325e7defefbfea8df1c9f34bf4d9ee03b75b788219c6b1ef49bdc5",
            "7a06eee41b789f4863d86b8778b1a201a6fedd56",
            "67c22a8859062b986818e8e72b0bcd9f59349c89",
            "271b017e1aa62a8ec3dbb571553662d74adb0890891da76ec7e47ffb400d7f19",
        ],
    ),
    "hashes": (
        SEEDED,
        DiceInputs(CODE, seeded("inline_config", 64), AUTHORITY, BootMode(0), False),
        [
            "084ef406c69ba74b1e24d062f9ab8a8d89da6e03e4c6b122857cf74fd6a4bee5",
            "90c9a2865df4fa5830643d6caef07c76aeaa15619828f1bda7f74482e2f0ae1e",
            "475708eb3b426f386cfce8f3baf5439046278dfa",
            "0d040e2f460052a5311c1b91dbf9b4408332ec29",
            "8965ed2ca416c372a4438d7703814a4131abca7d58463c15b6f6ddc87eac6fbd",
        ],
    ),
    "descriptors": (
        SEEDED,
        DiceInputs(
            CODE,
            seeded("config_desc", 40),
            AUTHORITY,
            BootMode(0),
            True,
            ZEROS,
            seeded("code_desc", 100),
            seeded("authority_desc", 65),
        ),
        [
            "20d50c685ad9e2df77607868190024c2044fb8de79aa9f5f12fca8da3708a310",
            "90c9a2865df4fa5830643d6caef07c76aeaa15619828f1bda7f74482e2f0ae1e",
            "475708eb3b426f386cfce8f3baf5439046278dfa",
            "521f035c21e32f16741c1eae6bded93ce321e0df",
            "0671c10866cd1287b692b7c6e3d5e9e98709b7fd2a7d0df09c86bc689e86e941",
        ],
    ),
}


@pytest.mark.parametrize("name", KNOWN_ANSWERS)
def test_the_profiles_known_answers(name):
    current, inputs, expected = KNOWN_ANSWERS[name]
    cdis = dice.next_cdis(current, inputs)
    issuer = issue(Role.LAYER, derive_key(current.attestation), None)
    certificate = dice.certify(issuer, cdis, inputs, critical=True).certificate
    assert expected == [
        cdis.attestation.hex(),
        cdis.sealing.hex(),
        subject_id(issuer.certificate),
        subject_id(certificate),
        hashlib.sha256(certificate.public_bytes(Encoding.DER)).hexdigest(),
    ]
    assert dice.parse(certificate.extensions.get_extension_for_oid(dice.OID).value.value) == inputs


def test_the_mode_and_the_hidden_input_enter_as_the_profile_says():
    """The known answers have zeros in both."""

    def kdf(secret, measured, info):
        key = hmac.digest(hashlib.sha512(measured).digest(), secret, "sha512")
        return hmac.digest(key, info + b"\1", "sha512")[:32]

    config = hashlib.sha512(b"a descriptor").digest()
    assert dice.next_cdis(START, INPUTS) == (
        kdf(b"a" * 32, b"c" * 64 + config + b"u" * 64 + b"\1" + b"h" * 64, b"CDI_Attest"),
        kdf(b"s" * 32, b"u" * 64 + b"\1" + b"h" * 64, b"CDI_Seal"),
    )


def test_a_descriptor_must_match_its_hash():
    layer = dice.certify(issue(Role.LAYER, derive_key(b""), None), START, INPUTS)
    extension = layer.certificate.extensions.get_extension_for_oid(dice.OID).value.value
    assert dice.parse(extension).config == b"a descriptor"
    with pytest.raises(ValueError, match="does not match its hash"):
        dice.parse(extension.replace(b"a descriptor", b"A descriptor"))
