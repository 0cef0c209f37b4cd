"""Revoke devices and certificates, and apply the revocations that devices hand back after a restore."""

from collections.abc import Set

from sqlmodel import Session, col, delete, select, update

from jetfleet_server.devices.history import record
from jetfleet_server.devices.rules.history import ENROLMENT, REVOKED
from jetfleet_server.schemas.rollout_state import SKIPPED, UNDECIDED
from jetfleet_server.store import revocations
from jetfleet_server.store.revocations import DIGEST_CHARS, add_revocations, revoked_names, serials_of
from jetfleet_server.store.tables.auth import AuditEntry, OperatorToken
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import Device, EnrolmentGrant, Revocation
from jetfleet_server.store.tables.health import Alert, Delivery, Webhook
from jetfleet_server.store.tables.rollouts import Assignment, Pin, Target
from jetfleet_server.store.tables.transfer import TimingCache


def revoke_device(session: Session, device: Device, who: str = "") -> None:
    """Revoke a device. Its row stays, for its results and so that its id is never given out again."""
    revoke_certificates(session, device)
    add_revocations(session, revocations.DEVICE, [device.id])
    record(session, device.id, ENROLMENT, "", REVOKED, who)
    device.revoked_at, device.session, device.serial, device.unsettled = now(), None, None, False
    for target in session.exec(select(Target).where(Target.device_id == device.id, Target.open)):
        member = target.member()
        target.store(member.but(state=SKIPPED if member.state in UNDECIDED else member.state, phase=None))
    for table in (Assignment, Pin, TimingCache):
        session.exec(delete(table).where(col(table.device_id) == device.id))

    firing = (col(Alert.device_id) == device.id) & col(Alert.cleared_at).is_(None)
    session.exec(update(Alert).where(firing).values(cleared_at=now()))


def revoke_certificates(session: Session, device: Device) -> None:
    add_revocations(session, revocations.CERTIFICATE, serials_of(device.certificate + device.earlier_certificates))
    device.earlier_certificates = ""


def barred(session: Session) -> tuple[list[int], list[str]]:
    """The serial numbers of revoked certificates, and the ids of revoked devices."""
    serials = sorted(int(serial, 16) for serial in revoked_names(session, revocations.CERTIFICATE))
    return serials, sorted(revoked_names(session, revocations.DEVICE))


def merge_revocations(session: Session, entries: Set[str], witness: str) -> list[str] | None:
    """Revoke what this database has forgotten. Return the devices to disconnect, or None if nothing was new."""
    if not (new := entries - set(session.exec(select(Revocation.entry)))):
        return None
    session.add_all(Revocation(entry=entry) for entry in new)
    detail = ", ".join(sorted(new))[:2000]
    session.add(AuditEntry(who=witness, address="", action="Revocations handed back", detail=detail, status=200))
    for operator in session.exec(select(OperatorToken)):
        if f"{revocations.OPERATOR}:{operator.digest[:DIGEST_CHARS]}" in new:
            operator.revoked_at = operator.revoked_at or now()
    for grant in session.exec(select(EnrolmentGrant)):
        if f"{revocations.TOKEN}:{grant.digest[:DIGEST_CHARS]}" in new:
            grant.expires_at = min(grant.expires_at, now())
    for webhook in session.exec(select(Webhook)).all():
        if f"{revocations.WEBHOOK}:{revocations.name_of_secret(webhook.secret)}" in new:
            session.exec(delete(Delivery).where(col(Delivery.webhook) == webhook.name))
            session.delete(webhook)
    return _revoke_devices_again(session, new)


def _revoke_devices_again(session: Session, new: Set[str]) -> list[str]:
    devices, ended = {device.id: device for device in session.exec(select(Device))}, []
    for name in revoked_names(session, revocations.DEVICE):
        if name not in devices:  # it enrolled after the backup
            session.add(devices.setdefault(name, Device(id=name, labels={}, certificate="")))
        if not devices[name].revoked_at:
            revoke_device(session, devices[name])
            ended.append(name)
    for device in (device for device in devices.values() if not device.revoked_at):
        if any(f"{revocations.CERTIFICATE}:{serial}" in new for serial in serials_of(device.certificate)):
            # Another board took its place, with a certificate that this database never saw.
            revoke_certificates(session, device)
            device.certificate, device.session = "", None
            ended.append(device.id)
    return ended
