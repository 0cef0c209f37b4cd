"""Listing alerts, and the operator's rules and silences."""

from collections.abc import Sequence
from datetime import timedelta

from sqlmodel import Session, col, delete, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.errors import NotFound
from jetfleet_server.fleet.devices import select_ids
from jetfleet_server.health_schemas import AlertView, RuleRequest, RuleView, SilenceRequest, SilenceView
from jetfleet_server.rules.alerts.kinds import KINDS, checked_kind
from jetfleet_server.rules.selection import joined
from jetfleet_server.store.health_tables import Alert, AlertRule, Silence
from jetfleet_server.store.tables import now

CLEARED_SHOWN = 200
MAX_RULES = 200  # and as many silences; each is held against every device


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
        silenced=alert.silenced,
    )


def firing_alerts(session: Session, devices: Sequence[str] | None = None) -> list[AlertView]:
    """The worst first."""
    query = select(Alert).where(col(Alert.cleared_at).is_(None))
    rows = session.exec(query if devices is None else query.where(col(Alert.device_id).in_(devices)))
    order = list(KINDS)
    return sorted(map(alert_view, rows), key=lambda alert: (alert.silenced, order.index(alert.kind), alert.device))


def cleared_alerts(session: Session, devices: Sequence[str] | None = None) -> list[AlertView]:
    query = select(Alert).where(col(Alert.cleared_at).is_not(None)).order_by(col(Alert.cleared_at).desc())
    query = query if devices is None else query.where(col(Alert.device_id).in_(devices))
    return [alert_view(alert) for alert in session.exec(query.limit(CLEARED_SHOWN))]


def list_rules(session: Session) -> list[RuleView]:
    """For each kind its default, then what overrides that, the strongest last."""
    own = sorted(session.exec(select(AlertRule)), key=lambda rule: (bool(rule.selector), rule.id))
    views = []
    for name, kind in KINDS.items():
        views.append(RuleView(kind=name, select=None, threshold=kind.threshold, unit=kind.unit, after_s=kind.after_s))
        views += [_rule_view(rule) for rule in own if rule.kind == name]
    return views


def put_rule(session: Session, name: str, request: RuleRequest) -> RuleView:
    """Over the rule of that kind and selector, if there is one."""
    kind = KINDS[name := checked_kind(name)]
    if request.threshold is not None and kind.threshold is None:
        raise JetfleetError(f"{name} has no threshold.", "Give it --after or --off.")
    if request.threshold is not None and request.threshold <= kind.least:
        raise JetfleetError(f"The threshold of {name} must be above {kind.least:g}.", "--off turns the alert off.")
    selector = _selector(session, request.select)
    values = request.model_dump(exclude={"select"}, exclude_none=True)
    for old in session.exec(select(AlertRule).where(AlertRule.kind == name, AlertRule.selector == selector)).all():
        values = old.model_dump(include={"threshold", "after_s"}) | values
        session.delete(old)
    _require_room(session.exec(select(AlertRule.id)).all(), "rules")
    session.add(rule := AlertRule(kind=name, selector=selector, **values))
    return _rule_view(rule)


def remove_rule(session: Session, name: str, selectors: Sequence[str]) -> None:
    same = (col(AlertRule.kind) == checked_kind(name)) & (col(AlertRule.selector) == joined(selectors))
    if not session.exec(delete(AlertRule).where(same)).rowcount:
        whom = joined(selectors) or "every device"
        raise NotFound(f"{name} has no rule for {whom}.", "`jetfleet alerts rules` shows them.")


def list_silences(session: Session) -> list[SilenceView]:
    return list(
        map(_silence_view, session.exec(select(Silence).where(Silence.until > now()).order_by(col(Silence.id))))
    )


def add_silence(session: Session, request: SilenceRequest, who: str) -> SilenceView:
    _require_room(list_silences(session), "silences")
    silence = Silence(
        kind=None if request.kind is None else checked_kind(request.kind),
        selector=_selector(session, request.select),
        until=now() + timedelta(seconds=request.for_s),
        who=who,
        reason=request.reason,
    )
    session.add(silence)
    session.flush()
    return _silence_view(silence)


def remove_silence(session: Session, number: int) -> None:
    if not session.exec(delete(Silence).where(col(Silence.id) == number)).rowcount:
        raise NotFound(f"There is no silence {number}.", "`jetfleet alerts silences` shows them.")


def _selector(session: Session, selectors: Sequence[str]) -> str:
    if selectors:
        select_ids(session, selectors)  # one that matches nothing is refused
    return joined(selectors)


def _require_room(present: Sequence[object], what: str) -> None:
    if len(present) >= MAX_RULES:
        raise JetfleetError(f"There may be at most {MAX_RULES} {what}.", "Label the devices, and select by the label.")


def _rule_view(rule: AlertRule) -> RuleView:
    return RuleView(select=rule.selector, unit=KINDS[rule.kind].unit, **rule.model_dump(exclude={"id", "selector"}))


def _silence_view(silence: Silence) -> SilenceView:
    return SilenceView(select=silence.selector, **silence.model_dump(exclude={"selector"}))
