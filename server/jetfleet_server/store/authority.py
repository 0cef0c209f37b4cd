"""The fleet's certificate authorities and signing keys. Each has generations, so that it can be replaced.

Certificates run from 1970 to 9999, so that neither a dead clock nor a year in a box strands a device.
Revocation is the control.
"""

import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from jetfleet_protocol.enrolment import fingerprint_of
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.messages import SHORT
from jetfleet_protocol.signing import public_key_text
from jetfleet_protocol.storage import write_atomically
from jetfleet_protocol.topics import identity
from jetfleet_server.core.home import Home
from jetfleet_server.store import certificates

Key = TypeVar("Key", ec.EllipticCurvePrivateKey, Ed25519PrivateKey)


class Generation(NamedTuple):
    key: ec.EllipticCurvePrivateKey
    certificate: str
    endorsement: str  # by the generation before, for whoever knows only that

    @property
    def name(self) -> x509.Name:
        return certificates.load(self.certificate).subject


class Authority:
    def __init__(self, home: Home) -> None:
        self.signing_keys = [_read_key(path, Ed25519PrivateKey) for path in _generations(home, "signing")]  # type: ignore[type-abstract]
        self._authorities = [_read_authority(path) for path in _generations(home, "ca")]
        if not (self.signing_keys and self._authorities):
            raise JetfleetError(f"The server's keys are missing from {home.keys}.", "Restore them from a backup.")
        self.signing_key, self._newest = self.signing_keys[-1], self._authorities[-1]
        self.certificate = self._newest.certificate
        self.fingerprint = fingerprint_of(self.certificate)
        self.by_fingerprint = {fingerprint_of(ca.certificate): ca.certificate for ca in self._authorities}
        self.all_certificates = "".join(self.by_fingerprint.values())

    def key_for(self, trusted: Sequence[str]) -> Ed25519PrivateKey:
        """Return the newest signing key that a device says it trusts."""
        known = (key for key in reversed(self.signing_keys) if public_key_text(key)[:SHORT] in trusted)
        return next(known, self.signing_key)

    def issued_last(self, certificate: str) -> bool:
        return certificates.load(certificate).issuer == self._newest.name

    def issue(self, subject: str, key: ec.EllipticCurvePublicKey, hosts: Iterable[str] = ()) -> str:
        return certificates.for_peer(identity(subject), key, hosts, self._newest.name, self._newest.key)

    def issue_files(self, stem: Path, subject: str, hosts: Iterable[str] = ()) -> tuple[Path, Path]:
        """Write a new certificate and its key.

        A listener's chain leads back to every authority that is still in use.
        """
        key, paths = ec.generate_private_key(ec.SECP256R1()), (Path(f"{stem}.crt"), Path(f"{stem}.key"))
        chain = "".join(ca.endorsement for ca in reversed(self._authorities[1:])) if hosts else ""
        _write_key(paths[1], key)
        write_atomically(paths[0], (self.issue(subject, key.public_key(), hosts) + chain).encode())
        return paths

    def revocation_list(self, serials: Sequence[int]) -> bytes:
        """Make a revocation list for each authority, since a certificate whose issuer has none is refused."""
        return b"".join(certificates.revocation_list(serials, ca.name, ca.key) for ca in self._authorities)


def add_signing_key(home: Home) -> None:
    _write_key(_next(home, "signing"), Ed25519PrivateKey.generate())


def add_authority(home: Home) -> None:
    key, name = ec.generate_private_key(ec.SECP256R1()), certificates.named(f"jetfleet CA {secrets.token_hex(4)}")
    chain = certificates.for_authority(name, key, name, key)
    for earlier in map(_read_authority, _generations(home, "ca")[-1:]):
        chain += certificates.for_authority(name, key, earlier.name, earlier.key)
    path = _next(home, "ca")
    write_atomically(path.with_suffix(".crt"), chain.encode())
    _write_key(path, key)  # last: it makes the generation count


def superseded_keys(home: Home) -> list[Path]:
    return [path for kind in ("ca", "signing") for path in _generations(home, kind)[:-1]]


def _generations(home: Home, kind: str) -> list[Path]:
    return sorted(home.keys.glob(f"{kind}-{'[0-9]' * 4}.key"))


def _next(home: Home, kind: str) -> Path:
    last = max((int(path.stem[-4:]) for path in _generations(home, kind)), default=0)
    return home.keys / f"{kind}-{last + 1:04}.key"


def _read_authority(path: Path) -> Generation:
    own, *endorsements = map(certificates.text, x509.load_pem_x509_certificates(path.with_suffix(".crt").read_bytes()))
    return Generation(_read_key(path, ec.EllipticCurvePrivateKey), own, "".join(endorsements))  # type: ignore[type-abstract]


def _read_key(path: Path, kind: type[Key]) -> Key:
    try:
        if isinstance(key := serialization.load_pem_private_key(path.read_bytes(), None), kind):
            return key
    except ValueError:
        pass
    raise JetfleetError(f"{path} is damaged.", "Restore it from a backup.")


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey | Ed25519PrivateKey) -> None:
    pem = key.private_bytes(certificates.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(path, pem, 0o600)
