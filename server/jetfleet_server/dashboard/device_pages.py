"""The overview, one device, a selection of devices, and adding devices."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlmodel import Session, col, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.operations import ACTION
from jetfleet_protocol.textfiles import validated
from jetfleet_server.api.context import Server, action_of
from jetfleet_server.core.times import length_s
from jetfleet_server.dashboard.charts import charts
from jetfleet_server.dashboard.device_forms import digest_of_selection
from jetfleet_server.dashboard.forms import Form, once
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.search import SHOW, Listing, listing
from jetfleet_server.dashboard.sign_in import SignedIn
from jetfleet_server.devices import service
from jetfleet_server.devices.history import device_changes
from jetfleet_server.devices.rules.selectors import parse_labels
from jetfleet_server.devices.storage import devices_named, get_device, select_ids
from jetfleet_server.devices.views import device_view
from jetfleet_server.health.history import history
from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.health.views import firing_alerts, fleet_status, fleet_totals
from jetfleet_server.models.storage import model_names
from jetfleet_server.results.views import whole_device
from jetfleet_server.schemas.common import Period
from jetfleet_server.schemas.devices import TokenRequest, TokenView
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import ENROLLED, Device

router = APIRouter()

LOG_TIMEOUT_S = 30
RANGES = {0.1: "6 min", 1: "1 hour", 24: "1 day", 168: "1 week", 720: "30 days"}
SHOWN_SELECTED = 50
SHOWN_ARRIVALS = 5


@router.get("/")
def overview(
    request: Request, server: Server, q: str = "", show: str = "", by: str = "", at: Annotated[int, Query(ge=1)] = 1
) -> Response:
    try:
        listed, problem = listing(server.database, q, show, at, by), None
    except JetfleetError as error:
        listed, problem = Listing(), str(error)
    fleet, by_device = fleet_status(server.database), defaultdict(list)
    with server.database.read() as session:
        for alert in firing_alerts(session, [device.id for device in listed.devices]):
            by_device[alert.device].append(alert)
    with fleet_totals(server.database) as totals:
        keys = sorted(key[1] for key in totals.totals if key[0] == "label")
    choices = SHOW | {name: kind.title for name, kind in KINDS.items()}
    search = {"q": q, "show": show, "by": by, "choices": choices, "keys": keys, "problem": problem}
    return page(request, "overview", fleet=fleet, listed=listed, alerts=by_device, **search)


@router.get("/devices/{device_id}")
def device_page(
    request: Request, server: Server, device_id: str, hours: Annotated[float, Query(ge=0, le=24_000)] = 0
) -> Response:
    with server.database.read() as session:
        device = get_device(session, device_id, even_revoked=True)
        known_h = (now() - device.enrolled_at).total_seconds() / 3600
        hours = hours or next((span for span in (0.1, 1) if known_h < span), 24)
        values = _for_forms(session, f"id={device.id}", [device.id], [device]) | {
            "device": whole_device(session, device),
            "alerts": firing_alerts(session, [device.id]),
            "changes": device_changes(session, device.id, Period()),
            "charts": charts(history(session, device.id, max(0.1, hours))),
        }
        return page(request, "device", revoked_at=device.revoked_at, hours=hours, ranges=RANGES, **values)


@router.get("/devices/{device_id}/logs")
async def logs_page(request: Request, server: Server, device_id: str, visitor: SignedIn) -> Response:
    action = action_of(request, server, visitor.token, "")
    logs = await service.device_logs(action, server.requests, device_id, None, LOG_TIMEOUT_S)
    return page(request, "logs", device_id=device_id, logs=sorted(logs.items(), key=lambda log: log[0][:5] != "build"))


@router.get("/selection")
def selection_page(
    request: Request, server: Server, select: str = "", device: Annotated[list[str] | None, Query()] = None
) -> Response:
    if not (selector := f"id in ({','.join(device)})" if device else select.strip()):
        raise JetfleetError("No device is selected.", "Tick some in the list of devices.")
    with server.database.read() as session:
        names = select_ids(session, [selector])
        first = devices_named(session, names[:SHOWN_SELECTED])
        return page(request, "selection", **_for_forms(session, selector, names, first))


@router.get("/enrol")
def enrol_page(request: Request, server: Server) -> Response:
    return _enrol_page(request, server, None)


@router.post("/enrol")
@once
def token_form(form: Form) -> Response:
    values = {"labels": parse_labels(form.listed("label")), **form.given("uses", "replaces")}
    wanted = validated(TokenRequest, values | form.read(length_s, expires_in_s="expires"), "The form")
    return _enrol_page(form.request, form.server, service.create_token(form.action, wanted))


def _enrol_page(request: Request, server: Server, made: TokenView | None) -> Response:
    latest = select(Device).where(ENROLLED).order_by(col(Device.enrolled_at).desc()).limit(SHOWN_ARRIVALS)
    with server.database.read() as session:
        arrivals = [(device_view(device), device.enrolled_at) for device in session.exec(latest)]
    return page(request, "enrol", made=made, arrivals=arrivals)


def _for_forms(session: Session, selector: str, names: Sequence[str], first: Sequence[Device]) -> dict[str, Any]:
    able = {name for device in first if (report := device.report()) for name in report.capabilities}
    actions = sorted(name.partition(":")[2] for name in able if name.startswith(f"{ACTION}:"))
    shown = digest_of_selection(names)
    return {"select": selector, "names": names, "shown": shown, "actions": actions, "models": model_names(session)}
