"""Making and reading X.509 certificates."""

import ipaddress
from collections.abc import Iterable
from datetime import datetime, timezone

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey as PrivateKey
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey as PublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.core.config import is_address

PEM = serialization.Encoding.PEM
BEGINNING = datetime(1970, 1, 1, tzinfo=timezone.utc)
NO_END = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)


def load(certificate: str) -> x509.Certificate:
    """Load a certificate, or the first of several."""
    return x509.load_pem_x509_certificates(certificate.encode())[0]


def text(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(PEM).decode()


def key_of(certificate: str) -> PublicKey:
    key = load(certificate).public_key()
    assert isinstance(key, PublicKey)
    return key


def named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def for_authority(name: x509.Name, key: PrivateKey, issuer: x509.Name, issuer_key: PrivateKey) -> str:
    return text(_builder(name, key.public_key(), issuer, issuer_key, authority=True).sign(issuer_key, hashes.SHA256()))


def for_peer(subject: str, key: PublicKey, hosts: Iterable[str], issuer: x509.Name, issuer_key: PrivateKey) -> str:
    """A listener's certificate if there are hosts, else a client's. Neither can stand in for the other."""
    names = [x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host) for host in hosts]
    purpose = ExtendedKeyUsageOID.SERVER_AUTH if names else ExtendedKeyUsageOID.CLIENT_AUTH
    builder = _builder(named(subject), key, issuer, issuer_key, authority=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return text(builder.sign(issuer_key, hashes.SHA256()))


def revocation_list(serials: Iterable[int], issuer: x509.Name, issuer_key: PrivateKey) -> bytes:
    # An expired list would lock every device out.
    builder = x509.CertificateRevocationListBuilder().issuer_name(issuer).last_update(BEGINNING).next_update(NO_END)
    for serial in serials:
        entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(BEGINNING)
        builder = builder.add_revoked_certificate(entry.build())
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM)


def requested_key(signing_request: str) -> PublicKey:
    """Take the key from a signing request. Nothing else is taken, since the server chooses the name."""
    try:
        request = x509.load_pem_x509_csr(signing_request.encode())
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, PublicKey) and key.curve.name == "secp256r1":
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise JetfleetError(
        "The signing request is not a valid one for a P-256 key.", "Enrol with `jetfleet-agent enroll`."
    )


def _builder(
    name: x509.Name, key: PublicKey, issuer: x509.Name, issuer_key: PrivateKey, authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=authority,
        crl_sign=authority,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, name, key, x509.random_serial_number())
        .not_valid_before(BEGINNING)
        .not_valid_after(NO_END)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
        .add_extension(x509.BasicConstraints(ca=authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
    )
