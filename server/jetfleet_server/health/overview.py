"""The fleet on one screen."""

from collections import Counter, defaultdict

from sqlmodel import Session, col, func, select

from jetfleet_protocol.status import SERVING
from jetfleet_server.fleet.devices import all_labels, all_reports
from jetfleet_server.fleet.rollout_views import rollout_view
from jetfleet_server.health.alerts import firing_alerts
from jetfleet_server.health_schemas import FleetStatus
from jetfleet_server.rules.alerts.notices import grouped
from jetfleet_server.rules.rollout.state import ROLLING_BACK, UNDER_WAY
from jetfleet_server.store.tables import Device, Fleet, Rollout


def fleet_status(session: Session) -> FleetStatus:
    alerts, labels = firing_alerts(session), all_labels(session)
    loud = [alert for alert in alerts if not alert.silenced]
    serving: dict[str, Counter[int]] = defaultdict(Counter)
    for report in all_reports(session).values():
        for name, status in report.models.items():
            if status.state == SERVING:
                serving[name][status.version] += 1
    under_way = select(Rollout).where(col(Rollout.state).in_([*UNDER_WAY, ROLLING_BACK])).order_by(col(Rollout.id))
    return FleetStatus(
        held=session.get_one(Fleet, 1).held,
        devices=len(labels),
        online=session.exec(select(func.count(col(Device.session)))).one(),
        troubled=len({alert.device for alert in loud}),
        silenced=len(alerts) - len(loud),
        alerts=grouped(loud, labels),
        serving={name: dict(sorted(serving[name].items(), reverse=True)) for name in sorted(serving)},
        rollouts=[rollout_view(session, rollout, in_full=False) for rollout in session.exec(under_way).all()],
    )
