"""Boots a home's device or recorder, and offers what it can then do with its keys.

The TEE holds a `DeviceIdentity`, and the recorder's server a `RecorderIdentity`. `grt_trust.tls` is imported
on first use, since a replay needs no TLS and should not wait for it to load.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from grt_trust import device_bound, identity_store
from grt_trust.attestation.appraisal import appraise
from grt_trust.attestation.endorsement_files import installed_endorsement
from grt_trust.attestation.policy import Peers, Policy, load_policy
from grt_trust.attestation.requirements import Requirements
from grt_trust.attestation.roots import own_root
from grt_trust.attestation_token import sign_token
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import Credential, Role
from grt_trust.boot.dice import BootMode
from grt_trust.boot.measured_boot import BootResult, Configuration, boot
from grt_trust.boot.measurement import CodeHashes, measure
from grt_trust.errors import Refused
from grt_trust.os.framing import MAX_FRAME
from grt_trust.release import VERSION
from grt_trust.signed_file import SignedFileKind, sign
from grt_trust.signed_report import REPORT, check_nonce

if TYPE_CHECKING:
    from grt_trust.tls import Channel, Endpoint


def boot_from_home(
    folder: Path, code: CodeHashes, configure: Callable[[], Configuration], mode: BootMode
) -> BootResult:
    """Boots with the home's root certificate and its endorsement of `code`, if it has one.

    People copy and save those two files in any encoding, so they are decoded here, outside the boot layer.
    """
    root = own_root(folder)
    return boot(folder, root, installed_endorsement(folder, code.measurement, root), code, configure, mode)


class DeviceIdentity:
    """The TEE's keys and policy. Loading reads every file that it will need, and no other party's secret."""

    def __init__(
        self, booted: BootResult, sku: str, policy: Policy, measurement: str = "", wrong_platform: str = ""
    ) -> None:
        self._booted = booted
        self._measurement = measurement
        self._wrong_platform = wrong_platform  # the reason for refusing, if the policy requires another
        self.id = booted.id
        self.sku = sku
        self.policy = policy

    @classmethod
    def load(
        cls,
        folder: Path,
        code: CodeHashes | None = None,
        engine: str = "numpy",
        confine: Callable[[], tuple[str, ...]] | None = None,
        mode: BootMode = BootMode.NORMAL,
        platform: str = "process",
    ) -> DeviceIdentity:
        """Boots the home's device. `code` is by default the measurement of what is installed.

        `confine` is called after the last file is read, and returns the names of the mechanisms that it has
        activated. Without it the process stays unconfined, and its certificate says so.

        A platform that the policy does not allow still boots, to record for one that cannot, and to attest.
        For all else its TEE must call `require_platform`.
        """
        policy = load_policy(folder)
        sku = identity_store.read_sku(folder)
        code = code or measure("device")

        def refusal(required: Requirements, configuration: Configuration) -> str:
            unmet, place = required.unmet_by(configuration), folder / identity_store.POLICY
            return unmet and f"this device's TEE {unmet}; change that, or [this_device] in {place}"

        def configure() -> Configuration:
            active = confine() if confine else ()
            configuration = Configuration(VERSION, sku, engine, policy.digest, active, platform, code.parts)
            if reason := refusal(policy.this_device._replace(platforms=frozenset()), configuration):
                raise Refused(reason)
            return configuration

        platforms = Requirements(platforms=policy.this_device.platforms)
        wrong_platform = refusal(platforms, Configuration(VERSION, platform=platform))
        booted = boot_from_home(folder, code, configure, mode)
        return cls(booted, sku, policy, code.measurement, wrong_platform)

    def require_platform(self) -> None:
        """Refuses unless the policy lets this platform handle weights, inputs and sealed data."""
        if self._wrong_platform:
            raise Refused(self._wrong_platform)

    def channel(self, policy: Policy | None = None) -> Channel:
        """Returns a new TLS channel to a recorder, with its first handshake message ready to drain.

        The recorder must satisfy `policy`, or by default the device's own.
        """
        channel = (self._endpoint if policy is None else self._new_endpoint(policy)).channel()
        channel.policy = policy or self.policy
        return channel

    def take_revocations(self, lists: Iterable[bytes]) -> None:
        """Applies those of the lists that a trusted authority has signed, and that are newer."""
        self.policy = self.policy.with_any_newer(lists)

    def party_channel(self, limit: int) -> Channel:
        """Returns a new TLS channel to a party of a hosted model, for messages of up to `limit` bytes."""
        return self._hosting_endpoint.channel(limit)

    def report(self, nonce: str) -> bytes:
        """Returns a signed attestation report that answers a verifier's nonce."""
        return self.sign(REPORT, check_nonce(nonce))

    def token(self, nonce: str) -> str:
        """Returns what `report` does, as an Entity Attestation Token."""
        return sign_token(nonce, self._report_signer)

    def sign(self, kind: SignedFileKind, body: bytes) -> bytes:
        """Returns a signed file of this kind, under the device's key for reports."""
        return sign(kind, body, self._report_signer)

    @property
    def is_revoked(self) -> bool:
        """Whether the device's authority has revoked this code, or its own policy denies it."""
        listed = self.policy.revocations_by(self._booted.authority)
        denied = (*self.policy.denied_measurements, *(listed.measurements if listed else ()))
        return self._booted.is_revoked or self._measurement in denied

    @property
    def sealing_keys(self) -> device_bound.SealingKeys:
        """The keys of device-bound data, with which a secure world is provisioned too."""
        self.require_platform()
        if self.is_revoked:
            raise device_bound.Withheld(
                f"this code, {self._measurement}, is revoked, so it seals and opens no data; upgrade grt"
            )
        booted = self._booted
        return device_bound.SealingKeys(booted.cdis.sealing, booted.generation, booted.generation_key)

    def encrypt_for_device(self, purpose: str, data: bytes) -> bytes:
        """Encrypts data so that only this device can decrypt it, and only for the same `purpose`."""
        return device_bound.encrypt(self.sealing_keys, purpose, data)

    def decrypt_for_device(self, purpose: str, encrypted: bytes) -> bytes:
        """Decrypts the device-bound data that `encrypt_for_device` returned."""
        return device_bound.decrypt(self.sealing_keys, purpose, encrypted)

    @cached_property
    def _report_signer(self) -> Credential:
        return self._booted.leaf(Role.DEVICE_REPORTS)

    @cached_property
    def _endpoint(self) -> Endpoint:
        return self._new_endpoint(self.policy)

    @cached_property
    def _hosting_endpoint(self) -> Endpoint:
        return self._new_endpoint(self.policy, hosting=True)

    def _new_endpoint(self, policy: Policy, hosting: bool = False) -> Endpoint:
        from grt_trust.tls import Endpoint

        return Endpoint(self._booted.leaf(Role.DEVICE_TLS), policy, server=False, hosting=hosting)


class RecorderIdentity:
    """The recorder's keys. It rereads the home for each channel, so no change or renewal needs a restart."""

    def __init__(self, folder: Path, code: CodeHashes, mode: BootMode) -> None:
        self._folder, self._code, self._mode = folder, code, mode
        self._endpoint: Endpoint | None = None
        self._reloading = threading.Lock()
        self._root = own_root(folder)
        self._boot()
        self.policy = load_policy(folder)

    @classmethod
    def load(
        cls, folder: Path, code: CodeHashes | None = None, mode: BootMode = BootMode.NORMAL
    ) -> RecorderIdentity:
        """Boots the home's recorder. `code` is by default the measurement of what is installed."""
        return cls(folder, code or measure("recorder"), mode)

    def channel(self, limit: int = MAX_FRAME) -> Channel:
        """Returns a new TLS channel that awaits a device, and takes messages of up to `limit` bytes.

        While the policy is unusable this raises, so no device is admitted.
        """
        from grt_trust.tls import Endpoint

        with self._reloading:
            policy = self.read_policy()
            if self._papers() != self._booted_with or policy.revocations != self.policy.revocations:
                self._boot()
            if self._endpoint is None or policy != self.policy:
                self._endpoint = Endpoint(self._tls, policy, server=True)
                self.policy = policy
            return self._endpoint.channel(limit)

    def read_policy(self) -> Policy:
        """Returns the policy that is in the home now."""
        return load_policy(self._folder)

    def shortcoming(self) -> str:
        """Returns why its own authority's devices, with a default policy, would refuse it now, if so."""
        default = Policy(Peers(()), Peers((self._root,)), revocations=self.policy.revocations)
        try:
            appraise(self.signer.chain, Role.RECORDER_SIGNING, default)
        except Refused as error:
            return str(error)
        return ""

    def _boot(self) -> None:
        papers = self._papers()
        booted = boot_from_home(self._folder, self._code, lambda: Configuration(VERSION), self._mode)
        self.id = booted.id
        self.signer = booted.leaf(Role.RECORDER_SIGNING)
        self._tls = booted.leaf(Role.RECORDER_TLS)
        self._booted_with, self._endpoint = papers, None

    def _papers(self) -> list[bytes]:
        """Returns the files that a renewal replaces."""
        names = (
            identity_files.RECORDER_CERTIFICATE,
            identity_store.update_certificate(self._code.measurement),
        )
        return [identity_files.read(self._folder, name) for name in names if (self._folder / name).exists()]
