"""Alerts, their rules, silences, webhooks and the fleet's status as operators see them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import httpx
from sqlmodel import Session, col, func, select

from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.health.rules.notices import grouped
from jetfleet_server.rollouts.views import rollout_view
from jetfleet_server.schemas.health import (
    AlertGroup,
    AlertView,
    FleetStatus,
    RuleView,
    SilenceView,
    WebhookView,
)
from jetfleet_server.schemas.rollout_state import ROLLING_BACK, UNDER_WAY
from jetfleet_server.store.changes import Ids, among
from jetfleet_server.store.database import Database
from jetfleet_server.store.summaries import Entry, Summary
from jetfleet_server.store.tables.base import Fleet, now
from jetfleet_server.store.tables.devices import ENROLLED, ONLINE, Device
from jetfleet_server.store.tables.health import Alert, AlertRule, Delivery, Silence, Webhook
from jetfleet_server.store.tables.rollouts import LEADS, Rollout

CLEARED_SHOWN = 200


def alert_view(alert: Alert) -> AlertView:
    kind = KINDS[alert.kind]
    return AlertView(
        id=alert.id,
        device=alert.device_id,
        kind=alert.kind,
        subject=alert.subject,
        title=kind.title,
        severity=kind.severity,
        message=alert.message,
        remedy=kind.remedy,
        fired_at=alert.fired_at,
        cleared_at=alert.cleared_at,
        began_at=alert.began_at or alert.fired_at,
        ended_at=alert.ended_at or alert.cleared_at,
        silenced=alert.silenced,
    )


def firing_alerts(session: Session, devices: Sequence[str] | None = None, kinds: Sequence[str] = ()) -> list[AlertView]:
    """List the alerts that fire, the worst first."""
    query = select(Alert).where(col(Alert.cleared_at).is_(None), *[col(Alert.kind).in_(kinds)] * bool(kinds))
    rows = session.exec(query if devices is None else query.where(col(Alert.device_id).in_(devices)))
    order = list(KINDS)
    return sorted(map(alert_view, rows), key=lambda alert: (alert.silenced, order.index(alert.kind), alert.device))


def cleared_alerts(session: Session, devices: Sequence[str] | None = None) -> list[AlertView]:
    query = select(Alert).where(col(Alert.cleared_at).is_not(None)).order_by(col(Alert.cleared_at).desc())
    query = query if devices is None else query.where(col(Alert.device_id).in_(devices))
    return [alert_view(alert) for alert in session.exec(query.limit(CLEARED_SHOWN))]


def list_rules(session: Session) -> list[RuleView]:
    """List each kind's default and then the rules that override it, the strongest last."""
    own = sorted(session.exec(select(AlertRule)), key=lambda rule: (bool(rule.selector), rule.id))
    views = []
    for name, kind in KINDS.items():
        views.append(RuleView(kind=name, select=None, threshold=kind.threshold, unit=kind.unit, after_s=kind.after_s))
        views += [rule_view(rule) for rule in own if rule.kind == name]
    return views


def list_silences(session: Session) -> list[SilenceView]:
    return list(map(silence_view, session.exec(select(Silence).where(Silence.until > now()).order_by(col(Silence.id)))))


def rule_view(rule: AlertRule) -> RuleView:
    return RuleView(select=rule.selector, unit=KINDS[rule.kind].unit, **rule.model_dump(exclude={"id", "selector"}))


def silence_view(silence: Silence) -> SilenceView:
    return SilenceView(select=silence.selector, **silence.model_dump(exclude={"selector"}))


def list_webhooks(session: Session) -> list[WebhookView]:
    waiting = dict(session.exec(select(Delivery.webhook, func.count()).group_by(col(Delivery.webhook))).all())
    return [
        WebhookView(
            host=httpx.URL(row.url).host,
            select=row.selector,
            waiting=waiting.get(row.name, 0),
            **row.model_dump(exclude={"secret"}),
        )
        for row in session.exec(select(Webhook).order_by(col(Webhook.name)))
    ]


def fleet_totals(database: Database) -> AbstractContextManager[Summary]:
    """Count the devices: in all, online, by the versions that they serve, and by label. Each entry holds its labels."""

    def load(session: Session, ids: Ids) -> Iterator[Entry]:
        rows = select(Device.id, Device.labels, Device.serving, ONLINE).where(ENROLLED, among(Device.id, ids))
        for device, labels, serving, online in session.exec(rows):
            keys: list[tuple[object, ...]] = [("devices", online), *(("label", key) for key in labels)]
            keys += [("serving", name, version, online) for name, version in serving.items()]
            yield Entry(device, counts=dict.fromkeys(keys, 1), value=labels)

    return database.summary("totals", load)


def alert_groups(database: Database, alerts: Sequence[AlertView]) -> list[AlertGroup]:
    if not alerts:
        return []
    with fleet_totals(database) as fleet:
        labels = {device: entry.value for device, entry in fleet.entries.items()}
    return grouped(alerts, labels)


def fleet_status(database: Database) -> FleetStatus:
    with database.read() as session:
        alerts, held = firing_alerts(session), session.get_one(Fleet, 1).held
        moving = select(Rollout).where(col(Rollout.state).in_([*UNDER_WAY, ROLLING_BACK]), LEADS)
        moving = moving.order_by(col(Rollout.id))
        rollouts = [rollout_view(session, rollout, in_full=False) for rollout in session.exec(moving).all()]
    with fleet_totals(database) as fleet:
        totals = fleet.totals.copy()
    serving, offline = defaultdict[str, Counter[int]](Counter), defaultdict[str, Counter[int]](Counter)
    for key in sorted((key for key in totals if key[0] == "serving"), key=lambda key: (key[1], -key[2])):
        _, name, version, online = key
        serving[name][version] += totals[key]
        if not online:
            offline[name][version] = totals[key]
    loud = [alert for alert in alerts if not alert.silenced]
    return FleetStatus(
        held=held,
        devices=totals["devices", True] + totals["devices", False],
        online=totals["devices", True],
        troubled=len({alert.device for alert in loud}),
        silenced=len(alerts) - len(loud),
        alerts=alert_groups(database, loud),
        serving={name: dict(versions) for name, versions in serving.items()},
        serving_offline={name: dict(versions) for name, versions in offline.items()},
        rollouts=rollouts,
    )
