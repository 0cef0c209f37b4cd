"""Start, watch and steer rollouts."""

from collections import defaultdict
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from sqlmodel import select

from jetfleet_protocol.textfiles import validated
from jetfleet_server.api.context import RowId, Server, Services
from jetfleet_server.auth.actions import require_not_held
from jetfleet_server.core.errors import Conflict
from jetfleet_server.core.shares import share_in
from jetfleet_server.core.times import length_s
from jetfleet_server.dashboard.forms import Fields, Form, once
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.models.storage import list_versions
from jetfleet_server.rollouts import service, views
from jetfleet_server.rollouts.storage import get_rollout
from jetfleet_server.schemas.operations import ActionRequest, UpgradeRequest
from jetfleet_server.schemas.rollout_state import Command
from jetfleet_server.schemas.rollouts import PlannedDevice, RolloutRequest
from jetfleet_server.store.tables.rollouts import AgentRelease

router = APIRouter()

Kind = Literal["models", "action", "upgrade"]
SHOWN_ROLLOUTS = 100
SHOWN_TARGETS = 50
OVERRIDES = ("supersede", "allow_interface_change", "allow_weak_check", "force")
GOALS = {"pause": ("paused",), "cancel": ("cancelled",), "rollback": ("rolling_back", "rolled_back")}
GOING = ("running", "awaiting_approval", "succeeded")


@router.get("/rollouts")
def rollouts_page(request: Request, server: Server) -> Response:
    with server.database.read() as session:
        return page(request, "rollouts", rollouts=views.latest_rollouts(session, SHOWN_ROLLOUTS))


@router.get("/start/{kind}")
def start_page(request: Request, server: Server, kind: Kind) -> Response:
    return _start_page(request, server, kind, Fields(request.query_params), plan=None)


@router.post("/start/{kind}/preview")
def preview_form(form: Form, kind: Kind) -> Response:
    wanted, waves = _request(kind, form), defaultdict[int, list[PlannedDevice]](list)
    if isinstance(wanted, RolloutRequest):
        plan = service.plan_rollout(form.action, wanted)
    else:
        plan = service.plan_operation(form.action, wanted)
    for device in plan.devices:
        waves[device.wave or 0].append(device)
    return _start_page(form.request, form.server, kind, form, plan=plan, waves=waves)


@router.post("/start/{kind}", status_code=303)
@once
def start_form(form: Form, kind: Kind) -> Response:
    if isinstance(wanted := _request(kind, form), RolloutRequest):
        rollout = service.start_rollout(form.action, wanted)
    else:
        rollout = service.start_operation(form.action, wanted)
    return form.done("It had already been started with these settings." * rollout.joined, f"/rollouts/{rollout.id}")


@router.get("/rollouts/{rollout_id}")
def rollout_page(request: Request, server: Server, rollout_id: RowId, state: str = "") -> Response:
    shown = views.rollout_page(server.database, rollout_id, state, SHOWN_TARGETS)
    return page(request, "rollout", state=state, **shown._asdict())


@router.post("/rollouts/{rollout_id}/{command}", status_code=303)
@once
def command_form(form: Form, rollout_id: RowId, command: Command) -> Response:
    wave, notice = form.read(int, wave="wave").get("wave"), ""
    try:
        service.command_rollout(form.action, rollout_id, command, wave)
    except Conflict:
        with form.server.database.read() as session:
            require_not_held(session)
            run = get_rollout(session, rollout_id).run()
        is_done = run.state in GOALS.get(command, GOING) and (command != "activate" or run.activated)
        if not (wave <= run.wave + 1 if wave else is_done):
            raise
        notice = f"Wave {wave} was already open." if wave else "That had already been done."
    return form.done(notice, f"/rollouts/{rollout_id}")


def _start_page(request: Request, server: Services, kind: Kind, given: Fields, **more: Any) -> Response:
    with server.database.read() as session:
        choices = [f"{version.name}:{version.version}" for version in reversed(list_versions(session))]
        if kind == "upgrade":
            choices = list(dict.fromkeys(reversed(session.exec(select(AgentRelease.version)).all())))
    return page(request, "start", kind=kind, given=given, choices=choices, **more)


def _request(kind: Kind, form: Fields) -> RolloutRequest | ActionRequest | UpgradeRequest:
    policy = form.given("waves_by", "window", "max_failures", "max_slowdown", "approve", "stage")
    policy |= {name: form.listed(name) for name in ("waves", "wave_order")} | form.read(length_s, soak_s="soak")
    quality = form.read(share_in, min_agreement="min_agreement", max_accuracy_drop="max_accuracy_drop")
    policy["quality"] = quality | form.read(length_s, shadow_s="shadow")
    values = {"policy": policy, **form.selection, **form.given("note")}
    if kind == "action":
        return validated(ActionRequest, values | form.given("name", "skip_unable"), "The form")
    if kind == "upgrade":
        return validated(UpgradeRequest, values | form.given("version", "skip_unable", "allow_downgrade"), "The form")
    values |= {"together": form.listed("together"), **form.given("model", *OVERRIDES)}
    return validated(RolloutRequest, values, "The form")
