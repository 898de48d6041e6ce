"""What may stand between a device and its recorder: an HTTP proxy, and a gateway that ends outer TLS."""

import base64
import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.service import Wire


def gateway_tls(folder):
    """Returns a gateway's TLS context, and the file that makes a client trust it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=gateway")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    file = folder / "gateway.pem"
    file.write_bytes(
        certificate + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    return context, str(file)


class Proxy(Wire):
    """An HTTP proxy whose login is me:p@ss. It connects to its target, whatever address it is asked for."""

    async def forward(self, near_in, near_out):
        self.request = await near_in.readuntil(b"\r\n\r\n")
        if base64.b64encode(b"me:p@ss") not in self.request:
            status = 401 if b"Proxy-Authorization" in self.request else 407  # as tinyproxy does
            near_out.write(b"HTTP/1.1 %d Who are you\r\n\r\n" % status)
            return near_out.close()
        near_out.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        return await super().forward(near_in, near_out)
