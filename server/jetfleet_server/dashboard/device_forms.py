"""The forms that change the selected devices, and their settings."""

import re
from collections.abc import Sequence
from typing import Literal

from fastapi import APIRouter, Response
from sqlmodel import select

from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted
from jetfleet_server.core.errors import Conflict
from jetfleet_server.core.shares import share_in
from jetfleet_server.core.times import length_s
from jetfleet_server.dashboard.forms import Form, once
from jetfleet_server.devices import service as devices
from jetfleet_server.devices.rules.selectors import parse_label_changes
from jetfleet_server.devices.storage import select_ids
from jetfleet_server.results import service as results
from jetfleet_server.results.rules.settings import Key
from jetfleet_server.rollouts import service as rollouts
from jetfleet_server.schemas.captures import CapturingRequest
from jetfleet_server.schemas.devices import LabelsRequest
from jetfleet_server.schemas.results import JobRequest, ReportingRequest
from jetfleet_server.schemas.rollouts import RebuildRequest
from jetfleet_server.schemas.settings import ThresholdRequest, parse_thresholds
from jetfleet_server.store.tables.rollouts import Rollout

router = APIRouter()


def digest_of_selection(names: Sequence[str]) -> str:
    return digest_of(list(names))[:16]


@router.post("/selection/labels", status_code=303)
@once
def label_form(form: Form) -> Response:
    if not (changes := parse_label_changes(form.listed("labels"))):
        raise JetfleetError("No label is given.", "Write site=berlin to set one, or site- to remove it.")
    changed = devices.label_devices(
        form.action, validated(LabelsRequest, {"labels": changes, **form.selection}, "The form")
    )
    return form.done(
        f"Labelled {counted(len(changed), 'device')}.", f"/devices/{changed[0].id}" if len(changed) == 1 else "/"
    )


@router.post("/selection/pins", status_code=303)
@once
def pin_form(form: Form) -> Response:
    count = rollouts.set_pins(form.action, [form["select"]], form["model"], pinned=not form["unpin"])
    return form.done(f"{'Unpinned' if form['unpin'] else 'Pinned'} {counted(count, 'device')}.")


@router.post("/selection/rebuilds", status_code=303)
@once
def rebuild_form(form: Form) -> Response:
    wanted = validated(RebuildRequest, {"select": [form["select"]], **form.given("model")}, "The form")
    number = rollouts.start_rebuild(form.action, wanted).id
    with form.server.database.read() as session:
        return form.done("", f"/rollouts/{session.exec(select(Rollout.id).where(Rollout.rebuild == number)).one()}")


@router.post("/selection/revocations", status_code=303)
@once
def revoke_form(form: Form) -> Response:
    with form.server.database.read() as session:
        names = select_ids(session, [form["select"]])
    if digest_of_selection(names) != form["shown"]:
        raise Conflict("The selection has changed since it was shown, so nothing was revoked.", "Reload the page.")
    devices.revoke_devices(form.action, form.server.revocations, form.server.disconnects, names)
    return form.done(f"Revoked {counted(len(names), 'device')}.", "/")


@router.post("/settings/threshold", status_code=303)
@once
def threshold_form(form: Form) -> Response:
    if re.search(r"(^|[=,])\s*0,\d+\s*(,|$)", form["threshold"]):
        raise JetfleetError("A comma separates thresholds here.", "Write a score with a decimal point, as in 0.1.")
    # A comma ends a threshold only after its score: ImageNet's labels have commas.
    typed = re.findall(r"\s*([\d.]+\s*(?=,|$)|[^=]*=[^,]*|[^=]+),?", form["threshold"])
    values = form.selection | form.given("clear") | parse_thresholds(filter(str.strip, typed))
    name = checked_name(form["model"], "model name")
    outcome = results.set_thresholds(form.action, name, validated(ThresholdRequest, values, "The form"))
    return form.done(f"The thresholds of {name} change on {counted(len(outcome.changed), 'device')}.")


@router.post("/settings/{kind}", status_code=303)
@once
def setting_form(form: Form, kind: Literal["job", "reporting", "capture"]) -> Response:
    if form["off"]:
        results.turn_off(form.action, Key(kind, checked_name(form["name"], "name")), form.selection["select"])
        return form.done("It is turned off there.")
    spec = form.given("model", "min_score", "max_score", "per_day", "name", "source")
    spec |= form.read(share_in, sample="sample") | form.read(length_s, every_s="every")
    if kind == "capture":
        capturing = validated(CapturingRequest, {"capturing": spec, **form.selection}, "The form")
        view = results.put_capturing(form.action, capturing.capturing, capturing)
        unwilling = f" {len(view.unwilling)} of them will not, until agent.toml has capture = true." * bool(
            view.unwilling
        )
        return form.done(f"It is set on {counted(len(view.devices), 'device')}.{unwilling}")
    values = {kind: spec, **form.selection}
    wanted = (
        validated(JobRequest, values, "The form") if kind == "job" else validated(ReportingRequest, values, "The form")
    )
    count = len(results.put_job(form.action, getattr(wanted, kind), wanted).devices)
    return form.done(f"It is set on {counted(count, 'device')}.")
