"""The overview, a device, and results."""

from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from sqlmodel import col, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import validated
from jetfleet_server.api.context import Server
from jetfleet_server.api.devices import NamedDevice
from jetfleet_server.dashboard.charts import charts
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.search import SHOW, Listing, listing
from jetfleet_server.dashboard.visitors import SignedIn
from jetfleet_server.fleet import devices
from jetfleet_server.fleet.operators import require_role
from jetfleet_server.fleet.records import list_records
from jetfleet_server.health.alerts import firing_alerts
from jetfleet_server.health.history import history
from jetfleet_server.health.overview import fleet_status
from jetfleet_server.rules.alerts.kinds import KINDS
from jetfleet_server.schemas import RecordFilter
from jetfleet_server.store.tables import ModelVersion, now

router = APIRouter()

LOG_TIMEOUT_S = 30
RANGES = {0.1: "6 min", 1: "1 hour", 24: "1 day", 168: "1 week", 720: "30 days"}


@router.get("/")
def overview(
    request: Request, server: Server, q: str = "", show: str = "", at: Annotated[int, Query(ge=1)] = 1
) -> Response:
    with server.database.read() as session:
        try:
            listed, problem = listing(session, q, show, at), None
        except JetfleetError as error:
            listed, problem = Listing(), str(error)
        rows = [devices.device_view(device) for device in listed.devices]
        alerts = firing_alerts(session, [device.id for device in rows])
        fleet = fleet_status(session)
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
    request: Request, server: Server, device: NamedDevice, hours: Annotated[float, Query(ge=0, le=24_000)] = 0
) -> Response:
    with server.database.read() as session:
        detail, alerts = devices.device_detail(session, device), firing_alerts(session, [device.id])
        known_h = (now() - device.enrolled_at).total_seconds() / 3600
        hours = hours or next((span for span in (0.1, 1) if known_h < span), 24)
        drawn = charts(history(session, device.id, max(0.1, hours)))
    return page(request, "device", device=detail, alerts=alerts, charts=drawn, hours=hours, ranges=RANGES)


@router.get("/devices/{device_id}/logs")
async def logs_page(request: Request, server: Server, device: NamedDevice, visitor: SignedIn) -> Response:
    require_role(visitor.token, "operator")
    reply, _ = await server.questions.ask(device, "logs", None, LOG_TIMEOUT_S)
    return page(request, "logs", device=device, logs=sorted(reply.body.items(), key=lambda log: log[0][:5] != "build"))


@router.get("/results")
def results_page(request: Request, server: Server, device: str = "", model: str = "", type: str = "") -> Response:
    given = {"device": device.strip(), "model": model, "type": type}
    wanted = validated(RecordFilter, {name: value for name, value in given.items() if value}, "The filter")
    with server.database.read() as session:
        models = session.exec(select(ModelVersion.name).distinct().order_by(col(ModelVersion.name))).all()
        return page(request, "results", results=list_records(session, "result", wanted)[::-1], models=models, **given)
