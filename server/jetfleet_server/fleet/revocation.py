"""Ending a device's membership for good."""

from sqlmodel import Session, col, delete, select, update

from jetfleet_server.rules.outcomes import PENDING, QUEUED, SUPERSEDED
from jetfleet_server.rules.rollout.state import SKIPPED, UNDECIDED
from jetfleet_server.store.health_tables import Alert
from jetfleet_server.store.tables import Assignment, Device, Pin, RebuildTarget, RevokedCertificate, Target, now
from jetfleet_server.store.transfer_tables import TimingCache


def revoke_device(session: Session, device: Device) -> None:
    """Its row stays, for its results and so that its id is never given out again."""
    revoke_certificates(session, device)
    device.revoked_at, device.session, device.serial, device.unsettled = now(), None, None, False
    for target in session.exec(select(Target).where(Target.device_id == device.id, Target.open)):
        member = target.member()
        target.store(member.but(state=SKIPPED if member.state in UNDECIDED else member.state, phase=None))
    for table in (Assignment, Pin, TimingCache):
        session.exec(delete(table).where(col(table.device_id) == device.id))
    waiting = (col(RebuildTarget.device_id) == device.id) & col(RebuildTarget.state).in_([QUEUED, PENDING])
    session.exec(update(RebuildTarget).where(waiting).values(state=SUPERSEDED))
    firing = (col(Alert.device_id) == device.id) & col(Alert.cleared_at).is_(None)
    session.exec(update(Alert).where(firing).values(cleared_at=now()))


def revoke_certificates(session: Session, device: Device) -> None:
    if held := device.certificate + device.earlier_certificates:
        session.add(RevokedCertificate(certificate=held))
    device.earlier_certificates = ""


def barred(session: Session) -> tuple[list[str], list[str]]:
    """Certificates, and ids."""
    ids = session.exec(select(Device.id).where(col(Device.revoked_at).is_not(None)))
    return list(session.exec(select(RevokedCertificate.certificate))), list(ids)
