"""Alerts and silences."""

from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from jetfleet_protocol.textfiles import validated
from jetfleet_server.api import health
from jetfleet_server.api.context import RowId, Server
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.visitors import Changer
from jetfleet_server.fleet.devices import all_labels
from jetfleet_server.health import alerts
from jetfleet_server.health_schemas import SilenceRequest
from jetfleet_server.rules.alerts.kinds import KINDS
from jetfleet_server.rules.alerts.notices import grouped

router = APIRouter()

Text = Annotated[str, Form()]


@router.get("/alerts")
def alerts_page(request: Request, server: Server) -> Response:
    with server.database.read() as session:
        firing, labels = alerts.firing_alerts(session), all_labels(session)
        lists = {
            "cleared": alerts.cleared_alerts(session),
            "silences": alerts.list_silences(session),
            "rules": alerts.list_rules(session),
        }
    loud, by_kind = [alert for alert in firing if not alert.silenced], defaultdict(list)
    for alert in loud:
        by_kind[alert.kind].append(alert)
    hushed = grouped([alert for alert in firing if alert.silenced], labels)
    return page(request, "alerts", groups=grouped(loud, labels), by_kind=by_kind, hushed=hushed, kinds=KINDS, **lists)


@router.post("/silences")
def silence_form(
    server: Server, who: Changer, for_s: Text, kind: Text = "", select: Text = "", reason: Text = ""
) -> Response:
    values = {"kind": kind or None, "select": [select] if select.strip() else [], "for_s": for_s, "reason": reason}
    health.add_silence(validated(SilenceRequest, values, "The form"), server, who)
    return RedirectResponse("/alerts", 303)


@router.post("/silences/{silence_id}/end")
def end_silence_form(server: Server, silence_id: RowId, _: Changer) -> Response:
    health.remove_silence(silence_id, server)
    return RedirectResponse("/alerts", 303)
