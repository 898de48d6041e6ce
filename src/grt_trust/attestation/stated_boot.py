"""Reads what a device's chain of certificates states about its boot, without verifying any of it.

That is enough for a TEE that describes itself, and for a chain that has been appraised already.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from cryptography import x509

from grt_trust.boot import dice
from grt_trust.boot.certificates import subject_id
from grt_trust.boot.measured_boot import Configuration
from grt_trust.boot.measurement import CodeHashes, Part


class StatedBoot(NamedTuple):
    device: str  # its id, like the next
    authority: str
    boot: dice.DiceInputs
    main: dice.DiceInputs

    @property
    def configuration(self) -> Configuration:
        return msgspec.json.decode(self.main.config, type=Configuration)

    @property
    def code(self) -> CodeHashes:
        parts = tuple(Part(*part) for part in self.configuration.parts)
        return CodeHashes("device", self.boot.code, self.main.code, parts)


def stated_boot(chain: Sequence[x509.Certificate]) -> StatedBoot:
    _, main, boot, device = chain
    issuer = device.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value.key_identifier
    return StatedBoot(subject_id(device), (issuer or b"").hex(), _dice_inputs(boot), _dice_inputs(main))


def _dice_inputs(layer: x509.Certificate) -> dice.DiceInputs:
    return dice.parse(layer.extensions.get_extension_for_oid(dice.OID).value.public_bytes())
