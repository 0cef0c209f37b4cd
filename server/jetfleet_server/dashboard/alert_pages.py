"""Alerts and silences."""

from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from jetfleet_protocol.textfiles import validated
from jetfleet_server.api.context import RowId, Server
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.sign_in import FormAction
from jetfleet_server.health import service
from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.health.views import alert_groups, cleared_alerts, firing_alerts, list_rules, list_silences
from jetfleet_server.schemas.health import SilenceRequest

router = APIRouter()

Text = Annotated[str, Form()]


@router.get("/alerts")
def alerts_page(request: Request, server: Server) -> Response:
    with server.database.read() as session:
        firing = firing_alerts(session)
        lists = {
            "cleared": cleared_alerts(session),
            "silences": list_silences(session),
            "rules": list_rules(session),
        }
    loud, by_kind = [alert for alert in firing if not alert.silenced], defaultdict(list)
    for alert in loud:
        by_kind[alert.kind].append(alert)
    groups, hushed = (alert_groups(server.database, each) for each in (loud, [a for a in firing if a.silenced]))
    return page(request, "alerts", groups=groups, by_kind=by_kind, hushed=hushed, kinds=KINDS, **lists)


@router.post("/silences", status_code=303)
def silence_form(
    server: Server, action: FormAction, for_s: Text, kind: Text = "", select: Text = "", reason: Text = ""
) -> Response:
    values = {"kind": kind or None, "select": [select] if select.strip() else [], "for_s": for_s, "reason": reason}
    service.add_silence(action, server.monitor, validated(SilenceRequest, values, "The form"))
    return RedirectResponse("/alerts", 303)


@router.post("/silences/{silence_id}/end", status_code=303)
def end_silence_form(server: Server, silence_id: RowId, action: FormAction) -> Response:
    service.remove_silence(action, server.monitor, silence_id)
    return RedirectResponse("/alerts", 303)
