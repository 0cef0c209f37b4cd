"""Routes about the fleet's health."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import Operator, RowId, Server
from jetfleet_server.fleet.devices import get_device, select_ids
from jetfleet_server.health import alerts, webhooks
from jetfleet_server.health.history import history
from jetfleet_server.health.metrics import exposition
from jetfleet_server.health.overview import fleet_status
from jetfleet_server.health_schemas import (
    AlertView,
    FleetStatus,
    History,
    RuleRequest,
    RuleView,
    SilenceRequest,
    SilenceView,
    WebhookRequest,
    WebhookView,
)

router, for_admins, prometheus = APIRouter(), APIRouter(), APIRouter()

Selectors = Annotated[list[str] | None, Query()]


@prometheus.get("/metrics", response_class=Response)
def metrics(server: Server) -> Response:
    """In Prometheus's text format."""
    with server.database.read() as session:
        return Response(exposition(session, server.gateway), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/status")
def status(server: Server) -> FleetStatus:
    """What needs attention, what serves, and what is rolling out."""
    with server.database.read() as session:
        return fleet_status(session)


@router.get("/devices/{device_id}/history")
def device_history(device_id: str, server: Server, hours: Annotated[float, Query(ge=0.01, le=24_000)] = 24) -> History:
    """Its telemetry over the last `hours`."""
    with server.database.read() as session:
        return history(session, get_device(session, device_id).id, hours)


@router.get("/alerts")
def list_alerts(server: Server, select: Selectors = None, cleared: bool = False) -> list[AlertView]:
    """Those that fire, the worst first; with `cleared`, then the last 200 that have cleared."""
    with server.database.read() as session:
        devices = select_ids(session, select) if select else None
        return alerts.firing_alerts(session, devices) + (alerts.cleared_alerts(session, devices) if cleared else [])


@router.get("/alert-rules")
def list_rules(server: Server) -> list[RuleView]:
    """Every kind of alert with its default, and the rules that override it."""
    with server.database.read() as session:
        return alerts.list_rules(session)


@router.post("/alert-rules/{kind}")
def put_rule(kind: str, request: RuleRequest, server: Server) -> RuleView:
    """Override an alert's default, for all devices or for those that match, now or later."""
    with server.database.write() as session:
        view = alerts.put_rule(session, kind, request)
    server.watch.round()
    return view


@router.delete("/alert-rules/{kind}", status_code=204)
def remove_rule(kind: str, server: Server, select: Selectors = None) -> None:
    """The one that was made with this kind and selector."""
    with server.database.write() as session:
        alerts.remove_rule(session, kind, select or ())
    server.watch.round()


@router.get("/silences")
def list_silences(server: Server) -> list[SilenceView]:
    """Those that hold now."""
    with server.database.read() as session:
        return alerts.list_silences(session)


@router.post("/silences")
def add_silence(request: SilenceRequest, server: Server, who: Operator) -> SilenceView:
    """Keep alerts out of notices and out of the overview for `for_s` seconds."""
    with server.database.write() as session:
        view = alerts.add_silence(session, request, who)
    server.watch.round()
    return view


@router.delete("/silences/{silence_id}", status_code=204)
def remove_silence(silence_id: RowId, server: Server) -> None:
    """End it now."""
    with server.database.write() as session:
        alerts.remove_silence(session, silence_id)
    server.watch.round()


@router.get("/webhooks")
def list_webhooks(server: Server) -> list[WebhookView]:
    """With the notices that wait for each."""
    with server.database.read() as session:
        return webhooks.list_webhooks(session)


@for_admins.post("/webhooks")
def add_webhook(request: WebhookRequest, server: Server) -> WebhookView:
    """The answer holds the secret that its notices are signed with. For admins."""
    with server.database.write() as session:
        return webhooks.add_webhook(session, request, server.config.dashboard)


@for_admins.delete("/webhooks/{name}", status_code=204)
def remove_webhook(name: Name, server: Server) -> None:
    """Also drops the notices that wait for it. For admins."""
    with server.database.write() as session:
        webhooks.remove_webhook(session, name)


@for_admins.post("/webhooks/{name}/tests", status_code=204)
def test_webhook(name: Name, server: Server) -> None:
    """Send it a notice now. For admins."""
    with server.database.read() as session:
        webhook = webhooks.get_webhook(session, name)
    webhooks.send_test(webhook)
