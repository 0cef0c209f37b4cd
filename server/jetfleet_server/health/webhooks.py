"""Notices: made from alerts, kept until each webhook has taken them, and signed as Standard Webhooks says."""

import base64
import hmac
import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import httpx
from pydantic_core import to_json
from sqlalchemy.exc import OperationalError
from sqlmodel import Session, col, delete, select, update

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.devices.rules.selectors import matches, parse
from jetfleet_server.devices.storage import all_facts, all_labels
from jetfleet_server.health.rules.kinds import ERROR
from jetfleet_server.health.rules.notices import grouped, headline, is_due
from jetfleet_server.health.views import alert_view
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.health import Alert, Delivery, Webhook

log = logging.getLogger(__name__)
TIMEOUT_S = 10
LONGEST_DELAY_S = 900
GIVE_UP_AFTER = timedelta(hours=24)
SECRET_PREFIX = "whsec_"


def make_notices(session: Session, quiet_s: float, dashboard_url: str) -> None:
    """Queue one notice for each kind of alert that has fired, and one for each that has cleared."""
    to_fire = col(Alert.cleared_at).is_(None) & ~col(Alert.announced) & ~col(Alert.silenced)
    news = defaultdict(list)
    for alert in session.exec(
        select(Alert).where(to_fire | (col(Alert.announced) & col(Alert.cleared_at).is_not(None)))
    ):
        news[alert.kind, alert.announced].append(alert)
    # Clearings first, or an alert that has come back would be the last heard of as cleared.
    for (kind, cleared), alerts in sorted(news.items(), key=lambda item: not item[0][1]):
        overtaken = cleared and bool({a.device_id for a in alerts} & {a.device_id for a in news.get((kind, False), ())})
        if overtaken or is_due([(a.cleared_at or a.fired_at).timestamp() for a in alerts], quiet_s, time.time()):
            firing = select(Alert.device_id).where(Alert.kind == kind, Alert.announced, col(Alert.cleared_at).is_(None))
            still = set(session.exec(firing)) if cleared else set()  # as when one of its two models is back
            told = [alert for alert in alerts if alert.device_id not in still]
            queue_notices(session, session.exec(select(Webhook)).all(), told, cleared, dashboard_url)
            for alert in alerts:
                alert.announced = not cleared


def queue_notices(
    session: Session, webhooks: Sequence[Webhook], alerts: Sequence[Alert], cleared: bool, dashboard_url: str
) -> None:
    views, labels = [alert_view(alert) for alert in alerts], all_labels(session)
    known = all_facts(session, even_revoked=True) if any(webhook.selector for webhook in webhooks) else {}
    for webhook in webhooks:
        terms = parse(webhook.selector)
        own = [
            v
            for v in views
            if (webhook.severity != ERROR or v.severity == ERROR) and matches(terms, known.get(v.device, {}))
        ]
        for group in grouped(own, labels):
            text = headline(group, cleared, f"{dashboard_url}/alerts")
            body = _body("alerts.cleared" if cleared else "alerts.fired", text, group)
            session.add(Delivery(webhook=webhook.name, notice=secrets.token_hex(12), body=body))


class WebhookSender:
    """Delivers notices, on a thread for each webhook so that a dead receiver delays no other."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._errands: dict[str, threading.Thread] = {}

    def deliver_due(self) -> None:
        with self._database.read() as session:
            names = session.exec(select(Delivery.webhook).distinct()).all()
        self._errands = {name: errand for name, errand in self._errands.items() if errand.is_alive()}
        for name in set(names) - self._errands.keys():
            self._errands[name] = threading.Thread(target=self._deliver_next, args=(name,), daemon=True)
            self._errands[name].start()

    def _deliver_next(self, name: str) -> None:
        """Deliver a webhook's oldest notice. One a second is also as fast as Slack takes them."""
        oldest = select(Delivery, Webhook).join(Webhook).where(Webhook.name == name).order_by(col(Delivery.id))
        with suppress(OperationalError):
            with self._database.read() as session:
                found = session.exec(oldest.limit(1)).first()
            if found and found[0].due_at <= now():
                try:
                    _deliver(self._database, *found)
                except OperationalError:  # the delivery cannot be recorded, so it would be repeated every second
                    time.sleep(LONGEST_DELAY_S)


def send_test(webhook: Webhook) -> None:
    text = f"This is a test of the jetfleet webhook {webhook.name}."
    if error := _post(webhook, secrets.token_hex(12), _body("test", text, None)):
        raise JetfleetError(
            f"{webhook.name} did not take the test: {error}.", "Check its address and the receiver's log."
        )


def _deliver(database: Database, delivery: Delivery, webhook: Webhook) -> None:
    error, it = _post(webhook, delivery.notice, delivery.body), col(Delivery.id) == delivery.id
    with database.write() as session:
        outcome = {"last_error": error} if error else {"last_error": None, "delivered_at": now()}
        session.exec(update(Webhook).where(col(Webhook.name) == webhook.name).values(outcome))
        if error and now() - delivery.created_at < GIVE_UP_AFTER:
            delay = timedelta(seconds=min(LONGEST_DELAY_S, 2 ** min(delivery.attempts, 16)))
            session.exec(update(Delivery).where(it).values(attempts=delivery.attempts + 1, due_at=now() + delay))
        else:
            session.exec(delete(Delivery).where(it))
    if error and error != webhook.last_error:
        log.warning("Webhook %s is tried again for a day: %s", webhook.name, error)


def _body(kind: str, text: str, data: object) -> str:
    return to_json({"type": kind, "timestamp": now(), "text": text, "mrkdwn": False, "data": data}).decode()


def _post(webhook: Webhook, notice: str, body: str) -> str | None:
    """Post a notice. Return what went wrong, without the address. No body is read, and no redirect is followed."""
    stamp, key = str(int(time.time())), base64.b64decode(webhook.secret.removeprefix(SECRET_PREFIX))
    signature = base64.b64encode(hmac.digest(key, f"{notice}.{stamp}.{body}".encode(), "sha256")).decode()
    headers = {
        "content-type": "application/json",
        "webhook-id": notice,
        "webhook-timestamp": stamp,
        "webhook-signature": f"v1,{signature}",
    }
    try:
        with httpx.stream("POST", webhook.url, content=body, headers=headers, timeout=TIMEOUT_S) as response:
            return None if response.is_success else f"it answered {response.status_code}"
    except (httpx.HTTPError, UnicodeError) as error:
        return str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
