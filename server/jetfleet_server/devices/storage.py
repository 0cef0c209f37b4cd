"""Find, select and label devices."""

import difflib
from collections.abc import Mapping, Sequence

from sqlmodel import Session, col, func, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.messages import Report
from jetfleet_protocol.program import has_control_characters
from jetfleet_protocol.status import ModelStatus
from jetfleet_protocol.window import ZONE_LABEL, zone_named
from jetfleet_server.core.errors import NotFound
from jetfleet_server.devices.rules.selectors import RESERVED, Facts, facts_of, is_selectable, matching_ids
from jetfleet_server.schemas.devices import MAX_LABELS
from jetfleet_server.store.changes import among
from jetfleet_server.store.tables.devices import ENROLLED, ONLINE, Device


def get_device(session: Session, device_id: str, even_revoked: bool = False) -> Device:
    if device := session.get(Device, device_id):
        if device.revoked_at and not even_revoked:
            raise NotFound(
                f"{device.id} was revoked on {device.revoked_at:%Y-%m-%d}.", "Enrol it again under another --id."
            )
        return device
    close = difflib.get_close_matches(device_id[:64], session.exec(select(Device.id)).all(), n=1)
    remedy = f"Did you mean {close[0]}?" if close else "`jetfleet device list` shows the fleet."
    raise NotFound(f"There is no device {device_id[:80]!r}.", remedy)


def all_devices(session: Session) -> list[Device]:
    return list(session.exec(select(Device).where(ENROLLED).order_by(col(Device.id))))


def all_reports(session: Session) -> dict[str, Report]:
    rows = session.exec(select(Device.id, Device.report_json).where(ENROLLED).order_by(col(Device.id)))
    return {device: Report.model_validate_json(report) for device, report in rows if report}


def report_of_each_platform(session: Session) -> dict[str, Report]:
    """Read one device's report for each fingerprint."""
    first = select(func.min(Device.id)).where(ENROLLED).group_by(col(Device.fingerprint))
    rows = session.exec(select(Device.id, Device.report_json).where(col(Device.id).in_(first)))
    return {device: Report.model_validate_json(report) for device, report in rows if report}


def offline_ids(session: Session) -> set[str]:
    return set(session.exec(select(Device.id).where(~ONLINE)))


def all_labels(session: Session) -> dict[str, Mapping[str, str]]:
    return dict(session.exec(select(Device.id, Device.labels).where(ENROLLED)).all())


def all_facts(session: Session, even_revoked: bool = False) -> dict[str, Facts]:
    query = select(Device.id, Device.labels, Device.platform_facts).order_by(col(Device.id))
    return {row[0]: facts_of(*row) for row in session.exec(query if even_revoked else query.where(ENROLLED))}


def select_ids(
    session: Session, selectors: Sequence[str], allow_empty: bool = False, even_revoked: bool = False
) -> list[str]:
    return matching_ids(selectors, all_facts(session, even_revoked), allow_empty)


def facts(device: Device) -> Facts:
    return facts_of(device.id, device.labels, device.platform_facts)


def select_devices(session: Session, selectors: Sequence[str], allow_empty: bool = False) -> list[Device]:
    return devices_named(session, select_ids(session, selectors, allow_empty))


def devices_named(session: Session, names: Sequence[str]) -> list[Device]:
    query = select(Device).where(ENROLLED, among(Device.id, chosen := set(names))).order_by(col(Device.id))
    return [device for device in session.exec(query) if device.id in chosen]


def page_of_devices(
    session: Session, selectors: Sequence[str] | None, after: str | None, limit: int | None
) -> Sequence[Device]:
    later = [col(Device.id) > after] if after else []
    query = select(Device).where(ENROLLED, *later).order_by(col(Device.id))
    if not selectors:
        return session.exec(query.limit(limit)).all()
    chosen = set(select_ids(session, selectors))
    ids = [name for name in session.exec(select(Device.id).where(*later).order_by(col(Device.id))) if name in chosen]
    if limit is None:
        return [device for device in session.exec(query) if device.id in chosen]
    return session.exec(query.where(col(Device.id).in_(ids[:limit]))).all()


def checked_labels(labels: Mapping[str, str], before: Mapping[str, str] = {}) -> dict[str, str]:
    """Refuse labels that cannot be used. Those that a device had `before` may stay as they are."""
    if len(labels) > MAX_LABELS:
        raise JetfleetError(f"A device may have at most {MAX_LABELS} labels.", "Remove some with KEY-.")
    for key, value in labels.items():
        if key.lower() in RESERVED:
            raise JetfleetError(f"A label cannot be called {key}: selectors use that name.", "Choose another key.")
        if "," in value or has_control_characters(value):
            raise JetfleetError(
                f"The value of {key} holds a comma or a control character.", "Give each label on its own, without them."
            )
        if value != before.get(key) and not is_selectable(key, value):
            raise JetfleetError(
                f"The selector {key}={value} would not match that value.",
                "Do not start it with =, or pad it with spaces.",
            )
    if (zone := labels.get(ZONE_LABEL)) and zone != before.get(ZONE_LABEL):
        try:
            return {**labels, ZONE_LABEL: zone_named(zone)}
        except ValueError as error:
            raise JetfleetError(f"The label {ZONE_LABEL} is for windows, and {error}.") from None
    return dict(labels)


def status_since(device: Device, model: str, generation: int) -> ModelStatus | None:
    """The model's status, if the device reported it while holding that document or a later one."""
    report = device.report() if device.holds(generation) else None
    return report.models.get(model) if report else None
