import itertools

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from trust.certificates import Credential
from trust.identity import provision


@pytest.fixture
def new_home(tmp_path):
    numbers = itertools.count()

    def make():
        folder = tmp_path / f"home{next(numbers)}"
        provision(folder, "g71-mp8")
        return folder

    return make


@pytest.fixture
def home(new_home):
    return new_home()


@pytest.fixture
def credential(home):
    """Loads one of the home's keys with its certificate."""

    def load(key, certificate):
        return Credential(
            load_pem_private_key((home / key).read_bytes(), None),
            x509.load_pem_x509_certificate((home / certificate).read_bytes()),
        )

    return load


@pytest.fixture
def authority(credential):
    return credential("authority/root.key", "root.pem")


@pytest.fixture
def redate():
    """Issues a certificate again with other dates."""

    def issue_again(holder, issuer, start, end):
        old = holder.certificate
        builder = x509.CertificateBuilder(
            old.issuer, old.subject, old.public_key(), old.serial_number, start, end, list(old.extensions)
        )
        return Credential(holder.key, builder.sign(issuer.key, None))

    return issue_again
