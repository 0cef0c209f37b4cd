"""Routes about the fleet's health."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import ApiAction, RowId, Server
from jetfleet_server.devices.storage import get_device, select_ids
from jetfleet_server.health import service, views
from jetfleet_server.health.history import history
from jetfleet_server.health.metrics import exposition
from jetfleet_server.schemas.health import (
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

router, prometheus = APIRouter(), APIRouter()
Selectors = Annotated[list[str] | None, Query()]


@prometheus.get("/metrics", response_class=Response)
def metrics(server: Server) -> Response:
    """Return the server's and the devices' metrics in Prometheus's text format."""
    return Response(exposition(server.database, server.gateway), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/status")
def status(server: Server) -> FleetStatus:
    """Show what needs attention, what serves, and what is rolling out."""
    return views.fleet_status(server.database)


@router.get("/devices/{device_id}/history")
def device_history(device_id: str, server: Server, hours: Annotated[float, Query(ge=0.01, le=24_000)] = 24) -> History:
    """Return a device's telemetry over the last `hours`."""
    with server.database.read() as session:
        return history(session, get_device(session, device_id).id, hours)


@router.get("/alerts")
def list_alerts(server: Server, select: Selectors = None, cleared: bool = False) -> list[AlertView]:
    """List the alerts that fire, the worst first. With `cleared`, the last 200 that have cleared follow."""
    with server.database.read() as session:
        devices = select_ids(session, select) if select else None
        return views.firing_alerts(session, devices) + (views.cleared_alerts(session, devices) if cleared else [])


@router.get("/alert-rules")
def list_rules(server: Server) -> list[RuleView]:
    """List every kind of alert with its default, and the rules that override it."""
    with server.database.read() as session:
        return views.list_rules(session)


@router.post("/alert-rules/{kind}")
def put_rule(kind: str, request: RuleRequest, server: Server, action: ApiAction) -> RuleView:
    """Override an alert's default, for all devices or for those that match, now or later."""
    return service.put_rule(action, server.monitor, kind, request)


@router.delete("/alert-rules/{kind}", status_code=204)
def remove_rule(kind: str, server: Server, action: ApiAction, select: Selectors = None) -> None:
    """Remove the rule that was made with this kind and selector."""
    service.remove_rule(action, server.monitor, kind, select or ())


@router.get("/silences")
def list_silences(server: Server) -> list[SilenceView]:
    """List the silences that hold now."""
    with server.database.read() as session:
        return views.list_silences(session)


@router.post("/silences")
def add_silence(request: SilenceRequest, server: Server, action: ApiAction) -> SilenceView:
    """Keep alerts out of notices and out of the overview for `for_s` seconds."""
    return service.add_silence(action, server.monitor, request)


@router.delete("/silences/{silence_id}", status_code=204)
def remove_silence(silence_id: RowId, server: Server, action: ApiAction) -> None:
    """End a silence now."""
    service.remove_silence(action, server.monitor, silence_id)


@router.get("/webhooks")
def list_webhooks(server: Server) -> list[WebhookView]:
    """List webhooks, with the number of notices that wait for each."""
    with server.database.read() as session:
        return views.list_webhooks(session)


@router.post("/webhooks")
def add_webhook(request: WebhookRequest, action: ApiAction) -> WebhookView:
    """Add a webhook. The answer holds the secret that its notices are signed with. This needs the admin role."""
    return service.add_webhook(action, request)


@router.delete("/webhooks/{name}", status_code=204)
def remove_webhook(name: Name, action: ApiAction) -> None:
    """Remove a webhook, and the notices that wait for it. This needs the admin role."""
    service.remove_webhook(action, name)


@router.post("/webhooks/{name}/tests", status_code=204)
def test_webhook(name: Name, action: ApiAction) -> None:
    """Send a webhook a test notice now. This needs the admin role."""
    service.test_webhook(action, name)
