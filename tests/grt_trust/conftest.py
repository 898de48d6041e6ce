import itertools

import pytest
from cryptography import x509

from grt_trust.attestation.authority import load_authority, provision
from grt_trust.boot.certificates import Credential


@pytest.fixture
def new_home(tmp_path):
    numbers = itertools.count()

    def make(**options):
        folder = tmp_path / f"home{next(numbers)}"
        provision(folder, "g71-mp8", **options)
        return folder

    return make


@pytest.fixture
def home(new_home):
    return new_home()


@pytest.fixture
def authority(home):
    return load_authority(home)


@pytest.fixture
def redate():
    """Issues a certificate again with other dates."""

    def issue_again(holder, issuer, start, end):
        old = holder.certificate
        builder = x509.CertificateBuilder(
            old.issuer, old.subject, old.public_key(), old.serial_number, start, end, list(old.extensions)
        )
        return Credential(holder.key, (builder.sign(issuer.key, None), *holder.chain[1:]))

    return issue_again
