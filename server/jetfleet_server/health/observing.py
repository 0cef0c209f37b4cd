"""Reading every device into what the alert rules take."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from sqlmodel import Session, col, select

from jetfleet_protocol.messages import SERVE, TRIAL
from jetfleet_protocol.status import FAILED, Update
from jetfleet_protocol.telemetry import Telemetry
from jetfleet_server.fleet.devices import facts
from jetfleet_server.rules.alerts.conditions import Observed, Wanted
from jetfleet_server.rules.selection import Facts
from jetfleet_server.store.tables import ENROLLED, Assignment, Device, Fleet, ModelVersion, Rollout, Target

UNDONE_SHOWN_S = 86400
LEAST_FRESHNESS_S = 120


def fresh_sample(device: Device, interval_s: float, now: float) -> Telemetry | None:
    """A backlog arrives oldest first, and what it says is over."""
    taken = device.telemetry.get("time")
    if (
        device.online
        and taken
        and now - datetime.fromisoformat(taken).timestamp() < max(LEAST_FRESHNESS_S, 3 * interval_s)
    ):
        return Telemetry.model_validate(device.telemetry)
    return None


def observe_fleet(session: Session, now: float) -> Iterator[tuple[str, Facts, Observed]]:
    interval_s = session.get_one(Fleet, 1).telemetry_interval_s
    assigned: dict[str, dict[str, Wanted]] = defaultdict(dict)
    free_to_switch = col(Assignment.phase).in_([TRIAL, SERVE]) & col(Assignment.window).is_(None)
    query = select(Assignment.device_id, ModelVersion.name, ModelVersion.version, ModelVersion.digest).join(
        ModelVersion
    )
    for device_id, name, version, digest in session.exec(query.where(free_to_switch)):
        assigned[device_id][name] = Wanted(version, digest)
    undone = _undone(session, now)
    for device in session.exec(select(Device).where(ENROLLED).execution_options(yield_per=200)):
        observed = Observed(
            online=device.online,
            report=device.report(),
            ahead=device.ahead,
            faults={code: (text, at) for code, (text, at) in device.faults.items()},
            last_seen=device.last_seen,
            sample=fresh_sample(device, interval_s, now),
            vitals=device.vitals(),
            assigned=assigned[device.id],
            undone=undone[device.id],
            dropped_at=device.dropped_at.timestamp() if device.dropped_at else None,
        )
        yield device.id, facts(device), observed


def _undone(session: Session, now: float) -> dict[str, dict[str, Update]]:
    """Failures of the last day, until a later rollout has the device."""
    query = (
        select(Target, ModelVersion.name, ModelVersion.version, Assignment.rollout_id)
        .join(Rollout, col(Rollout.id) == Target.rollout_id)
        .join(ModelVersion, col(ModelVersion.id) == Rollout.version_id)
        .outerjoin(
            Assignment, (col(Assignment.device_id) == Target.device_id) & (Assignment.model == ModelVersion.name)
        )
        .where(Target.state == FAILED)
        .order_by(col(Rollout.id))
    )
    found: dict[str, dict[str, Update]] = defaultdict(dict)
    for target, name, version, owner in session.exec(query):
        if (owner or 0) < target.rollout_id and now - (member := target.member()).since < UNDONE_SHOWN_S:
            found[member.device][name] = Update(version=version, state=FAILED, failure=member.failure)
    return found
