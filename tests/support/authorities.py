"""An authority whose lists of revocations a test hands out by itself, and the machines that it certifies."""

import itertools
import secrets
import time

from cryptography import x509

from grt.home import revocation_lists
from grt.home.folder import Home
from grt_trust.attestation import enrolment
from grt_trust.attestation.authority import load_authority
from grt_trust.attestation.policy import load_policy
from grt_trust.attestation.revocations import Revocations
from grt_trust.boot.certificates import NEVER, subject_id
from support.commands import Device
from support.parties import edit_policy


class Authority:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        Home(self.home).ensure()
        self._signer = load_authority(self.home)
        self.id = subject_id(self._signer.certificate)
        self._numbers = itertools.count(1)

    def machine(self, folder, recorder=False):
        machine = Device(folder)
        Home(machine.home).ensure(maker=self.home, recorder=recorder)
        return machine

    def certify(self, machine, expires=NEVER):
        requests = enrolment.requests_of(machine.home)
        keys = {party: enrolment.requested_key(request) for party, request in requests.items()}
        enrolment.install(machine.home, enrolment.answer(self.home, keys, expires))

    def sign(self, *ids, code=(), days_old=0, others=0):
        """Returns the next list. `others` is a number of unknown devices that it revokes too."""
        ids += tuple(secrets.token_hex(20) for _ in range(others))
        issued = int(time.time() - days_old * 86_400)
        return Revocations(1, self.id, next(self._numbers), issued, ids, code).signed_by(self._signer.key)

    def list_in(self, machine):
        return load_policy(machine.home).revocations_by(self.id)


def install(machine, listed):
    revocation_lists.install(Home(machine.home), listed.encode())
    return listed


def recorder_id(machine):
    return subject_id(x509.load_pem_x509_certificate((machine.home / "recorder/recorder.pem").read_bytes()))


def require(machine, section, line):
    """Adds a line to a section of the machine's policy."""
    edit_policy(machine.home, f"\n[{section}]", f"\n[{section}]\n{line}\n")
