"""Certificates for the other programs that may read devices' records."""

import logging
from collections.abc import Sequence
from pathlib import Path

from jetfleet_protocol import topics
from jetfleet_server.store import certificates
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.database import Database
from jetfleet_server.store.revocations import CERTIFICATE, add_revocations, revoked_names, serials_of

log = logging.getLogger(__name__)


def follow_readers(folder: Path, listed: Sequence[str], authority: Authority, database: Database) -> None:
    """Issue certificates to listed readers that lack one, and revoke those of readers that are no longer listed."""
    for path in folder.glob("*.crt"):
        if path.stem not in listed and (certificate := _readers_certificate(path)):
            with database.write() as session:  # first, so that a power cut cannot leave it valid and forgotten
                add_revocations(session, CERTIFICATE, serials_of(certificate))
            path.with_suffix(".key").unlink(missing_ok=True)
            path.unlink()
            log.info("%s is no longer among the readers, and its certificate is revoked", path.stem)
    with database.read() as session:
        revoked = revoked_names(session, CERTIFICATE)
    for name in listed:
        certificate = _readers_certificate(folder / f"{name}.crt")
        valid = certificate and authority.issued_last(certificate) and not serials_of(certificate) & revoked
        if not (valid and (folder / f"{name}.key").exists()):
            authority.issue_files(folder / name, topics.reader(name))


def _readers_certificate(path: Path) -> str | None:
    """Read a reader's certificate. Return None for any other file, such as a copy of the CA's."""
    try:
        certificate = certificates.load(path.read_text())
    except (FileNotFoundError, ValueError):
        return None
    is_readers = certificate.subject == certificates.named(topics.reader(path.stem))
    return certificates.text(certificate) if is_readers else None
