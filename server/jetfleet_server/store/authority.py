"""The fleet's certificate authority and its signing key.

Certificates run from 1970 to 9999, so that neither a dead clock nor a year in a box strands a device.
Revocation is the control.
"""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from jetfleet_protocol.enrolment import fingerprint_of
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import write_atomically
from jetfleet_server.config import is_address
from jetfleet_server.store.home import Home

PEM = serialization.Encoding.PEM
BEGINNING = datetime(1970, 1, 1, tzinfo=timezone.utc)
NO_END = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)


class Authority:
    def __init__(self, home: Home) -> None:
        key, signing_key = (
            serialization.load_pem_private_key((home.keys / name).read_bytes(), None)
            for name in ("ca.key", "signing.key")
        )
        if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(signing_key, Ed25519PrivateKey):
            raise JetfleetError(f"The keys in {home.keys} are not the server's.", "Restore them from a copy.")
        self.signing_key, self._key = signing_key, key
        self.certificate = home.ca.read_text()
        self.fingerprint = fingerprint_of(self.certificate)
        self._name = x509.load_pem_x509_certificate(self.certificate.encode()).subject

    @staticmethod
    def create(home: Home) -> None:
        key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"jetfleet CA {secrets.token_hex(4)}")
        certificate = (
            _builder(name, name, key.public_key(), key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(authority=True), critical=True)
            .sign(key, hashes.SHA256())
        )
        _write_key(home.keys / "ca.key", key)
        _write_key(home.keys / "signing.key", Ed25519PrivateKey.generate())
        write_atomically(home.ca, certificate.public_bytes(PEM))

    def issue(self, subject: str, key: ec.EllipticCurvePublicKey, hosts: Iterable[str] = ()) -> str:
        """A listener's certificate if there are hosts, else a client's. Neither can stand in for the other."""
        names = [
            x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host) for host in hosts
        ]
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if names else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = (
            _builder(_name(subject), self._name, key, self._key)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(authority=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        )
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM).decode()

    def issue_files(self, stem: Path, subject: str, hosts: Iterable[str] = ()) -> tuple[Path, Path]:
        """Write a new certificate and its key."""
        key, paths = ec.generate_private_key(ec.SECP256R1()), (Path(f"{stem}.crt"), Path(f"{stem}.key"))
        write_atomically(paths[0], self.issue(subject, key.public_key(), hosts).encode())
        _write_key(paths[1], key)
        return paths

    def revocation_list(self, certificates: Iterable[str]) -> bytes:
        # An expired list would lock every device out.
        builder = (
            x509.CertificateRevocationListBuilder().issuer_name(self._name).last_update(BEGINNING).next_update(NO_END)
        )
        for certificate in certificates:
            serial = x509.load_pem_x509_certificate(certificate.encode()).serial_number
            entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(BEGINNING)
            builder = builder.add_revoked_certificate(entry.build())
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def requested_key(signing_request: str) -> ec.EllipticCurvePublicKey:
    """Only the key is taken from a request: the server chooses the name."""
    try:
        request = x509.load_pem_x509_csr(signing_request.encode())
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise JetfleetError(
        "The signing request is not a valid one for a P-256 key.", "Enrol with `jetfleet-agent enroll`."
    )


def certifies(certificate: str, key: ec.EllipticCurvePublicKey) -> bool:
    return x509.load_pem_x509_certificate(certificate.encode()).public_key() == key


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, issuer_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(BEGINNING)
        .not_valid_after(NO_END)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
    )


def _key_usage(authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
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


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey | Ed25519PrivateKey) -> None:
    write_atomically(
        path, key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()), 0o600
    )
