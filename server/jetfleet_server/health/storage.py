"""Read what the alert rules need to know of each device."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from sqlmodel import Session, col, select

from jetfleet_protocol.messages import SERVE, TRIAL
from jetfleet_protocol.status import FAILED, Update
from jetfleet_protocol.telemetry import Telemetry
from jetfleet_server.devices.rules.selectors import Facts
from jetfleet_server.devices.storage import facts
from jetfleet_server.health.rules.conditions import Observed, Wanted
from jetfleet_server.store.changes import Ids, among
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import ENROLLED, Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment, Rollout, Target

UNDONE_SHOWN_S = 86400
LEAST_FRESHNESS_S = 120


def fresh_until(device: Device, interval_s: float) -> float:
    """Return until when its latest sample counts as current. After an outage, old samples arrive first."""
    if not (device.online and (taken := device.telemetry.get("time"))):
        return 0
    return datetime.fromisoformat(taken).timestamp() + max(LEAST_FRESHNESS_S, 3 * interval_s)


def observe_fleet(session: Session, ids: Ids, now: float) -> Iterator[tuple[str, Facts, Observed]]:
    interval_s = session.get_one(Fleet, 1).telemetry_interval_s
    assigned: dict[str, dict[str, Wanted]] = defaultdict(dict)
    free_to_switch = col(Assignment.phase).in_([TRIAL, SERVE]) & col(Assignment.window).is_(None)
    query = select(Assignment.device_id, ModelVersion.name, ModelVersion.version, ModelVersion.digest).join(
        ModelVersion
    )
    for device_id, name, version, digest in session.exec(query.where(free_to_switch, among(Assignment.device_id, ids))):
        assigned[device_id][name] = Wanted(version, digest)
    undone = _undone(session, ids, now)
    for device in session.exec(select(Device).where(ENROLLED, among(Device.id, ids)).execution_options(yield_per=200)):
        observed = Observed(
            online=device.online,
            report=device.report(),
            ahead=device.ahead,
            faults={code: (text, at) for code, (text, at) in device.faults.items()},
            last_seen=device.last_seen,
            sample=Telemetry.model_validate(device.telemetry) if now < fresh_until(device, interval_s) else None,
            vitals=device.vitals(),
            assigned=assigned[device.id],
            undone=undone[device.id],
            dropped_at=device.dropped_at.timestamp() if device.dropped_at else None,
        )
        yield device.id, facts(device), observed


def _undone(session: Session, ids: Ids, now: float) -> dict[str, dict[str, Update]]:
    """Find the last day's failures that a rollback has hidden, until a later rollout has the device."""
    query = (
        select(Target, ModelVersion.name, ModelVersion.version, Assignment.rollout_id)
        .join(Rollout, col(Rollout.id) == Target.rollout_id)
        .join(ModelVersion, col(ModelVersion.id) == Rollout.version_id)
        .outerjoin(
            Assignment, (col(Assignment.device_id) == Target.device_id) & (Assignment.model == ModelVersion.name)
        )
        .where(Target.state == FAILED, among(Target.device_id, ids))
        .order_by(col(Rollout.id))
    )
    found: dict[str, dict[str, Update]] = defaultdict(dict)
    for target, name, version, owner in session.exec(query):
        if (owner or 0) < target.rollout_id and now - (member := target.member()).since < UNDONE_SHOWN_S:
            found[member.device][name] = Update(version=version, state=FAILED, failure=member.failure)
    return found
