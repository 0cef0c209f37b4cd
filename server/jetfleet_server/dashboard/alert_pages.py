"""Alerts and silences."""

from collections import defaultdict

from fastapi import APIRouter, Request, Response

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import validated
from jetfleet_server.api.context import RowId, Server
from jetfleet_server.core.times import length_s
from jetfleet_server.dashboard.forms import Form, once
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.health import service
from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.health.views import alert_groups, cleared_alerts, firing_alerts, list_rules, list_silences
from jetfleet_server.schemas.health import SilenceRequest

router = APIRouter()

EVERY_KIND = "*"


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
    more = {"silenced": len(firing) - len(loud), "titles": [(name, kind.title) for name, kind in KINDS.items()]}
    return page(request, "alerts", groups=groups, by_kind=by_kind, hushed=hushed, kinds=KINDS, **lists, **more)


@router.post("/silences", status_code=303)
@once
def silence_form(form: Form) -> Response:
    if not form["kind"]:
        raise JetfleetError("No alert is chosen.", "Choose the one to silence.")
    if form["kind"] == EVERY_KIND and not (form["select"] or form["reason"]):
        raise JetfleetError("This would silence every alert on every device.", "If you mean that, give a reason.")
    values = form.given("reason") | form.selection | form.read(length_s, for_s="for")
    request = validated(SilenceRequest, values | {"kind": form["kind"].strip(EVERY_KIND) or None}, "The form")
    service.add_silence(form.action, form.server.monitor, request)
    return form.done("The silence has begun.", "/alerts")


@router.post("/silences/{silence_id}/end", status_code=303)
@once
def end_silence_form(form: Form, silence_id: RowId) -> Response:
    service.remove_silence(form.action, form.server.monitor, silence_id)
    return form.done("The silence has ended.", "/alerts")
