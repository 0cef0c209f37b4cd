"""Operator actions on alert rules, silences and webhooks."""

import base64
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import httpx
from sqlmodel import Session, col, delete, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.auth.actions import Action, on
from jetfleet_server.core.errors import Conflict, NotFound
from jetfleet_server.devices.rules.selectors import joined
from jetfleet_server.devices.storage import select_ids
from jetfleet_server.health.monitor import AlertMonitor
from jetfleet_server.health.rules.kinds import KINDS, checked_kind
from jetfleet_server.health.views import (
    list_silences,
    list_webhooks,
    rule_view,
    silence_view,
)
from jetfleet_server.health.webhooks import SECRET_PREFIX, queue_notices, send_test
from jetfleet_server.schemas.health import (
    RuleRequest,
    RuleView,
    SilenceRequest,
    SilenceView,
    WebhookRequest,
    WebhookView,
)
from jetfleet_server.store.revocations import WEBHOOK, add_revocations, name_of_secret
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.health import Alert, AlertRule, Delivery, Silence, Webhook

MAX_RULES = 200  # and as many silences, since each is checked against every device
MAX_WEBHOOKS = 20


def put_rule(action: Action, monitor: AlertMonitor, name: str, request: RuleRequest) -> RuleView:
    """Add a rule. If there is one of that kind and selector, the new one keeps the values that it does not give."""
    with _changing_alerts(action.to(f"Change the alert {name} {on(request.select)}"), monitor) as session:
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
        return rule_view(rule)


def remove_rule(action: Action, monitor: AlertMonitor, name: str, selectors: Sequence[str]) -> None:
    with _changing_alerts(action.to(f"Reset the alert {name} {on(selectors)}"), monitor) as session:
        same = (col(AlertRule.kind) == checked_kind(name)) & (col(AlertRule.selector) == joined(selectors))
        if not session.exec(delete(AlertRule).where(same)).rowcount:
            whom = joined(selectors) or "every device"
            raise NotFound(f"{name} has no rule for {whom}.", "`jetfleet alerts rules` shows them.")


def add_silence(action: Action, monitor: AlertMonitor, request: SilenceRequest) -> SilenceView:
    with _changing_alerts(
        action.to(f"Silence {request.kind or 'all alerts'} {on(request.select)}"), monitor
    ) as session:
        _require_room(list_silences(session), "silences")
        silence = Silence(
            kind=None if request.kind is None else checked_kind(request.kind),
            selector=_selector(session, request.select),
            until=now() + timedelta(seconds=request.for_s),
            who=action.who,
            reason=request.reason,
        )
        session.add(silence)
        session.flush()
        return silence_view(silence)


def remove_silence(action: Action, monitor: AlertMonitor, number: int) -> None:
    with _changing_alerts(action.to(f"End silence {number}"), monitor) as session:
        if not session.exec(delete(Silence).where(col(Silence.id) == number)).rowcount:
            raise NotFound(f"There is no silence {number}.", "`jetfleet alerts silences` shows them.")


def add_webhook(action: Action, request: WebhookRequest) -> WebhookView:
    """Add a webhook, and queue notices of the alerts that already fire."""
    with action.to(f"Add the webhook {request.name}").transaction("admin", while_held=True) as session:
        url = _checked_url(request.url)
        if session.get(Webhook, request.name):
            raise Conflict(
                f"There is already a webhook called {request.name}.", "Remove it first, or choose another name."
            )
        if len(list_webhooks(session)) >= MAX_WEBHOOKS:
            raise JetfleetError(f"There may be at most {MAX_WEBHOOKS} webhooks.", "Remove one.")
        secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
        webhook = Webhook(name=request.name, url=str(url), secret=secret, severity=request.severity)
        webhook.selector = _selector(session, request.select, request.allow_empty)
        session.add(webhook)
        firing = session.exec(select(Alert).where(Alert.announced, col(Alert.cleared_at).is_(None))).all()
        queue_notices(session, [webhook], firing, False, action.server.config.dashboard)
    return WebhookView(
        name=request.name, host=url.host, secret=secret, select=webhook.selector, severity=webhook.severity
    )


def remove_webhook(action: Action, name: str) -> None:
    with action.to(f"Remove the webhook {name}").transaction("admin", while_held=True) as session:
        session.exec(delete(Delivery).where(col(Delivery.webhook) == name))
        session.delete(webhook := _webhook(session, name))
        add_revocations(session, WEBHOOK, [name_of_secret(webhook.secret)])


def test_webhook(action: Action, name: str) -> None:
    with action.to(f"Test the webhook {name}").audited("admin", while_held=True):
        with action.server.database.read() as session:
            webhook = _webhook(session, name)
        send_test(webhook)


@contextmanager
def _changing_alerts(action: Action, monitor: AlertMonitor) -> Iterator[Session]:
    """Check the fleet again after the commit, so that the next listing already shows the change."""
    with action.transaction(while_held=True) as session:
        yield session
    monitor.check()


def _selector(session: Session, selectors: Sequence[str], allow_empty: bool = False) -> str:
    if selectors:
        select_ids(session, selectors, allow_empty)  # one that matches nothing is refused
    return joined(selectors)


def _require_room(present: Sequence[object], what: str) -> None:
    if len(present) >= MAX_RULES:
        raise JetfleetError(f"There may be at most {MAX_RULES} {what}.", "Label the devices, and select by the label.")


def _checked_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536:
            return url
    raise JetfleetError("A webhook's address must be a URL that starts with https:// or http://.", "Copy all of it.")


def _webhook(session: Session, name: str) -> Webhook:
    if webhook := session.get(Webhook, name):
        return webhook
    raise NotFound(f"There is no webhook {name!r}.", "`jetfleet webhook list` shows them.")
