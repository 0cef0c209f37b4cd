"""The fleet on one screen."""

import json
from collections import Counter, defaultdict

from sqlalchemy import String, cast
from sqlmodel import Session, col, func, select

from jetfleet_server.fleet.devices import all_labels
from jetfleet_server.fleet.rollout_views import rollout_view
from jetfleet_server.health.alerts import firing_alerts
from jetfleet_server.health_schemas import FleetStatus
from jetfleet_server.rules.alerts.notices import grouped
from jetfleet_server.rules.rollout.state import ROLLING_BACK, UNDER_WAY
from jetfleet_server.store.tables import ENROLLED, Device, Fleet, Rollout


def fleet_status(session: Session) -> FleetStatus:
    alerts = firing_alerts(session)
    loud = [alert for alert in alerts if not alert.silenced]
    serving: dict[str, Counter[int]] = defaultdict(Counter)
    as_text = cast(col(Device.serving), String)
    # One query for all three counts, since each pass over a large fleet's rows takes long.
    counts = select(as_text, func.count(), func.count(col(Device.session))).where(ENROLLED).group_by(as_text)
    alike = session.exec(counts).all()
    for versions, devices, _ in alike:
        for name, version in json.loads(versions).items():
            serving[name][version] += devices
    under_way = select(Rollout).where(col(Rollout.state).in_([*UNDER_WAY, ROLLING_BACK])).order_by(col(Rollout.id))
    return FleetStatus(
        held=session.get_one(Fleet, 1).held,
        devices=sum(devices for _, devices, _ in alike),
        online=sum(online for _, _, online in alike),
        troubled=len({alert.device for alert in loud}),
        silenced=len(alerts) - len(loud),
        alerts=grouped(loud, all_labels(session)) if loud else [],
        serving={name: dict(sorted(serving[name].items(), reverse=True)) for name in sorted(serving)},
        rollouts=[rollout_view(session, rollout, in_full=False) for rollout in session.exec(under_way).all()],
    )
