"""A broker certificate, issued by a certificate authority created for one run."""

import datetime
from collections.abc import Iterable
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shufflefl_mq.storage.text_files import write_secret

_VALIDITY_PERIOD = datetime.timedelta(days=5 * 365)
_CLOCK_SKEW = datetime.timedelta(days=1)
_PEM = serialization.Encoding.PEM
type _Extension = tuple[x509.ExtensionType, bool]


def write_certificates(directory: Path, hosts: Iterable[str]) -> str:
    """Write ca.pem, server.pem and server.key, and return ca.pem's text. The authority's key is never stored."""
    ca_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca_name, server_name = map(x509.Name.from_rfc4514_string, ("CN=shufflefl authority", "CN=shufflefl broker"))
    now = datetime.datetime.now(datetime.UTC)

    def issue_certificate(name: x509.Name, key: ec.EllipticCurvePublicKey, *extensions: _Extension) -> bytes:
        serial_number = x509.random_serial_number()
        builder = x509.CertificateBuilder(ca_name, name, key, serial_number, now - _CLOCK_SKEW, now + _VALIDITY_PERIOD)
        for extension, critical in (
            (x509.SubjectKeyIdentifier.from_public_key(key), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), False),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical)
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(_PEM)

    key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # Signs certificates, CRLs.
    constraints = x509.BasicConstraints(ca=True, path_length=0)
    host_names = x509.SubjectAlternativeName(map(_parse_general_name, hosts))
    ca = issue_certificate(ca_name, ca_key.public_key(), (constraints, True), (key_usage, True))
    server = issue_certificate(server_name, server_key.public_key(), (host_names, False))
    key = server_key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    for name, content in (("ca.pem", ca), ("server.pem", server), ("server.key", key)):
        write_secret(directory / name, content)
    return ca.decode()


def _parse_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
