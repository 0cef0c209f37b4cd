"""The list of all that has been revoked. Devices keep a signed copy, so that a restore forgets none of it."""

import hashlib
from collections.abc import Iterable

from cryptography import x509
from sqlmodel import Session, col, select

from jetfleet_server.store.tables.devices import Revocation

DEVICE, CERTIFICATE, OPERATOR, TOKEN, WEBHOOK = "device", "certificate", "operator", "token", "webhook"
DIGEST_CHARS = 32


def add_revocations(session: Session, kind: str, names: Iterable[str]) -> None:
    for name in names:
        session.merge(Revocation(entry=f"{kind}:{name}"))


def revoked_names(session: Session, kind: str) -> set[str]:
    entries = session.exec(select(Revocation.entry).where(col(Revocation.entry).startswith(f"{kind}:")))
    return {entry.partition(":")[2] for entry in entries}


def serials_of(certificates: str) -> set[str]:
    loaded = x509.load_pem_x509_certificates(certificates.encode()) if certificates else []
    return {f"{certificate.serial_number:x}" for certificate in loaded}


def name_of_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()[:DIGEST_CHARS]
