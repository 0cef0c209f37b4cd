"""Rolling up and expiring, so that the database stops growing."""

from datetime import timedelta

from sqlalchemy import and_
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, delete, select

from jetfleet_protocol.messages import CAPTURES_STREAM, FILES_STREAM
from jetfleet_server.devices.history import expire_changes
from jetfleet_server.health.history import roll_up
from jetfleet_server.results.captures import expire_captures
from jetfleet_server.results.rules.drift import KEPT_S
from jetfleet_server.results.writer import KEPT_KINDS
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.auth import AuditEntry, BrowserSession
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import EnrolmentGrant
from jetfleet_server.store.tables.health import Alert, Hour, Silence
from jetfleet_server.store.tables.results import Baseline, StoredRecord, Stream
from jetfleet_server.store.tables.transfer import Patch
from jetfleet_server.transfer.patches import forget_patches

EXPIRED_AT_ONCE = 20_000
MAX_ROUNDS = 50
PATCHES_KEPT = timedelta(days=30)
AUDIT_KEPT = timedelta(days=400)


def tidy(database: Database, keep_days: float) -> None:
    """Roll up and expire old rows, in short transactions so that devices are not kept waiting."""
    for _ in range(MAX_ROUNDS):
        with database.write() as session:
            if not (roll_up(session) | _expire(session, keep_days)):
                return


def drop_old_captures(database: Database, keep_days: float, limit_mb: float) -> None:
    for _ in range(MAX_ROUNDS):
        with database.write() as session:
            if not expire_captures(session, now() - timedelta(days=keep_days), limit_mb * (1 << 20)):
                return


def drop_old_patches(database: Database, files: Files) -> None:
    """Delete old patches. One that is asked for again comes out the same, so a download of it still resumes."""
    with database.write() as session:
        orphans = forget_patches(session, col(Patch.created_at) < now() - PATCHES_KEPT)
    files.drop(orphans)


def _expire(session: Session, keep_days: float) -> bool:
    cutoff, later = now() - timedelta(days=keep_days), aliased(Stream)
    session.exec(delete(Hour).where(col(Hour.start) < cutoff))
    session.exec(delete(Alert).where(col(Alert.cleared_at) < cutoff, ~col(Alert.announced)))
    session.exec(delete(Baseline).where(col(Baseline.changed_at) < now() - timedelta(seconds=KEPT_S)))
    session.exec(delete(Silence).where(col(Silence.until) < now()))
    session.exec(delete(AuditEntry).where(col(AuditEntry.time) < min(cutoff, now() - AUDIT_KEPT)))
    expire_changes(session, min(cutoff, now() - AUDIT_KEPT))
    session.exec(delete(EnrolmentGrant).where(col(EnrolmentGrant.expires_at) < cutoff))
    session.exec(delete(BrowserSession).where(col(BrowserSession.expires_at) < now()))
    # A device's last stream of each kind stays: it may repeat a batch of that one, however long it was away.
    alike = and_(
        *(col(later.id).endswith(end) == col(Stream.id).endswith(end) for end in (FILES_STREAM, CAPTURES_STREAM))
    )
    newer = select(later.id).where(later.device_id == Stream.device_id, later.heard_at > Stream.heard_at, alike)
    has_later = newer.exists()
    session.exec(delete(Stream).where(col(Stream.heard_at) < cutoff, has_later))
    old = select(StoredRecord.id).where(col(StoredRecord.kind).in_(KEPT_KINDS), StoredRecord.received_at < cutoff)
    gone = session.exec(delete(StoredRecord).where(col(StoredRecord.id).in_(old.limit(EXPIRED_AT_ONCE))))
    return gone.rowcount == EXPIRED_AT_ONCE
