"""Devices, platforms and enrolment tokens as operators see them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sqlmodel import Session, col, select

from jetfleet_protocol.status import FAILED, SERVING, Update
from jetfleet_server.devices.rules.platforms import Outcome, by_platform, outcomes_of, platform_models
from jetfleet_server.devices.storage import all_reports
from jetfleet_server.schemas.devices import DeviceDetail, DeviceView, GrantView, PlatformModel, PlatformView
from jetfleet_server.schemas.results import RecordView
from jetfleet_server.schemas.settings import SettingView
from jetfleet_server.store.changes import Ids, among
from jetfleet_server.store.database import Database
from jetfleet_server.store.summaries import Entry
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import ENROLLED, Device, EnrolmentGrant
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Pin, Rollout, Target

REPORTED_FIELDS = ("platform", "local_url", "models", "jobs", "findings", "needs_reboot", "agent_version", "zone")


def device_view(device: Device) -> DeviceView:
    report = device.report()
    return DeviceView(
        id=device.id,
        online=device.online,
        last_seen=device.last_seen,
        labels=device.labels,
        telemetry=device.telemetry,
        bytes_up=device.bytes_up,
        bytes_down=device.bytes_down,
        **{name: getattr(report, name) for name in REPORTED_FIELDS if report},
    )


def device_detail(
    session: Session, device: Device, events: list[RecordView], settings: list[SettingView]
) -> DeviceDetail:
    assigned = (
        select(ModelVersion.name, ModelVersion.version)
        .join(Assignment, col(Assignment.version_id) == ModelVersion.id)
        .where(Assignment.device_id == device.id)
    )
    return DeviceDetail(
        **dict(device_view(device)),
        enrolled_at=device.enrolled_at,
        cache=report.cache if (report := device.report()) else None,
        assigned=dict(session.exec(assigned).all()),
        pins=[pin or "*" for pin in session.exec(select(Pin.model).where(Pin.device_id == device.id))],
        records_dropped=device.records_dropped,
        events=events,
        settings=settings,
    )


def platform_views(session: Session) -> list[PlatformView]:
    return by_platform(all_reports(session), _undone_failures(session))


class ModelTotals(NamedTuple):
    serving: Counter[tuple[str, str, bool]]  # devices, by a version's name and digest, and whether they are online
    platforms: list[tuple[str, list[PlatformModel]]]


def model_totals(database: Database) -> ModelTotals:
    """Count how the models fare across the fleet, reading only the devices that have changed since the last time."""

    def load(session: Session, ids: Ids) -> Iterator[Entry]:
        undone, rows = _undone_failures(session, ids), select(Device).where(ENROLLED, among(Device.id, ids))
        for device in session.exec(rows.execution_options(yield_per=200)):
            if (report := device.report()) and (platform := report.platform):
                served = ((name, status.digest) for name, status in report.models.items() if status.state == SERVING)
                counts = Counter[object](("serving", version, device.online) for version in served)
                counts["name", platform.fingerprint, str(platform)] = 1
                outcomes = outcomes_of(report, undone.get(device.id, {}))
                counts.update(("outcome", platform.fingerprint, outcome) for outcome in outcomes)
                yield Entry(device.id, counts=counts)

    with database.summary("models", load) as summary:
        totals = list(summary.totals.items())
    serving = Counter({(*version, online): count for (kind, version, online), count in totals if kind == "serving"})
    names = {fingerprint: name for (kind, fingerprint, name), _ in totals if kind == "name"}
    outcomes: dict[str, dict[Outcome, int]] = defaultdict(dict)
    for (kind, fingerprint, outcome), count in totals:
        if kind == "outcome":
            outcomes[fingerprint][outcome] = count
    in_order = sorted(outcomes, key=names.__getitem__)
    return ModelTotals(serving, [(names[key], platform_models(outcomes[key])) for key in in_order])


def _undone_failures(session: Session, ids: Ids = None) -> dict[str, dict[str, Update]]:
    """Find each device's latest failure by model, on its present platform. A rollback removes it from the reports."""
    query = (
        select(Target, ModelVersion.name, ModelVersion.version, Device.fingerprint)
        .join(Rollout, col(Rollout.id) == Target.rollout_id)
        .join(ModelVersion)
        .join(Device, col(Device.id) == Target.device_id)
        .where(Target.state == FAILED, among(Device.id, ids))
        .order_by(col(Rollout.id))
    )
    found: dict[str, dict[str, Update]] = {}
    for target, name, version, fingerprint in session.exec(query):
        if (member := target.member()).platform == fingerprint:
            found.setdefault(member.device, {})[name] = Update(version=version, state=FAILED, failure=member.failure)
    return found


def list_grants(session: Session) -> list[GrantView]:
    usable = select(EnrolmentGrant).where(EnrolmentGrant.uses_left > 0, EnrolmentGrant.expires_at > now())
    return [
        GrantView(id=grant.id, **grant.model_dump())
        for grant in sorted(session.exec(usable), key=lambda g: g.expires_at)
    ]
