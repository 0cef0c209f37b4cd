"""The overview, a device, and results."""

from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import validated
from jetfleet_server.api.context import Server, action_of
from jetfleet_server.dashboard.charts import charts
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.search import SHOW, Listing, listing
from jetfleet_server.dashboard.sign_in import SignedIn
from jetfleet_server.devices import service
from jetfleet_server.devices.storage import get_device
from jetfleet_server.health.history import history
from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.health.views import firing_alerts, fleet_status
from jetfleet_server.models.storage import model_names
from jetfleet_server.results.views import list_records, whole_device
from jetfleet_server.schemas.results import RecordFilter
from jetfleet_server.store.tables.base import now

router = APIRouter()

LOG_TIMEOUT_S = 30
RANGES = {0.1: "6 min", 1: "1 hour", 24: "1 day", 168: "1 week", 720: "30 days"}


@router.get("/")
def overview(
    request: Request, server: Server, q: str = "", show: str = "", at: Annotated[int, Query(ge=1)] = 1
) -> Response:
    try:
        listed, problem = listing(server.database, q, show, at), None
    except JetfleetError as error:
        listed, problem = Listing(), str(error)
    rows, fleet = listed.devices, fleet_status(server.database)
    with server.database.read() as session:
        alerts = firing_alerts(session, [device.id for device in rows])
    by_device = defaultdict(list)
    for alert in alerts:
        by_device[alert.device].append(alert)
    choices = SHOW | {name: kind.title for name, kind in KINDS.items()}
    search = {"q": q, "show": show, "choices": choices, "problem": problem, "found": listed.found}
    return page(
        request, "overview", fleet=fleet, rows=rows, alerts=by_device, at=listed.at, pages=listed.pages, **search
    )


@router.get("/devices/{device_id}")
def device_page(
    request: Request, server: Server, device_id: str, hours: Annotated[float, Query(ge=0, le=24_000)] = 0
) -> Response:
    with server.database.read() as session:
        device = get_device(session, device_id)
        detail = whole_device(session, device)
        alerts = firing_alerts(session, [device.id])
        known_h = (now() - device.enrolled_at).total_seconds() / 3600
        hours = hours or next((span for span in (0.1, 1) if known_h < span), 24)
        drawn = charts(history(session, device.id, max(0.1, hours)))
    return page(request, "device", device=detail, alerts=alerts, charts=drawn, hours=hours, ranges=RANGES)


@router.get("/devices/{device_id}/logs")
async def logs_page(request: Request, server: Server, device_id: str, visitor: SignedIn) -> Response:
    action = action_of(request, server, visitor.token, "")
    logs = await service.device_logs(action, server.requests, device_id, None, LOG_TIMEOUT_S)
    return page(request, "logs", device_id=device_id, logs=sorted(logs.items(), key=lambda log: log[0][:5] != "build"))


@router.get("/results")
def results_page(request: Request, server: Server, device: str = "", model: str = "", type: str = "") -> Response:
    given = {"device": device.strip(), "model": model, "type": type}
    wanted = validated(RecordFilter, {name: value for name, value in given.items() if value}, "The filter")
    with server.database.read() as session:
        models = model_names(session)
        return page(request, "results", results=list_records(session, "result", wanted)[::-1], models=models, **given)
