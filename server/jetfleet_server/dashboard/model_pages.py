"""Models and rollouts."""

from collections import Counter, defaultdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from sqlmodel import col, select

from jetfleet_server.api.context import RowId, Server
from jetfleet_server.api.rollouts import Command, command_rollout
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.visitors import Changer
from jetfleet_server.fleet import registry
from jetfleet_server.fleet.devices import all_reports, undone_failures
from jetfleet_server.fleet.recovery import require_not_held
from jetfleet_server.fleet.rollout_views import rollout_view
from jetfleet_server.fleet.rollouts import get_rollout
from jetfleet_server.rules.platforms import by_platform
from jetfleet_server.store.tables import Rollout

router = APIRouter()

SHOWN_ROLLOUTS = 100
SHOWN_TARGETS = 50


@router.get("/models")
def models_page(request: Request, server: Server) -> Response:
    versions, on_platforms = defaultdict(list), defaultdict(list)
    with server.database.read() as session:
        reports = all_reports(session)
        for version in sorted(registry.list_versions(session), key=lambda row: (row.name, -row.version)):
            versions[version.name].append(registry.version_view(version, reports))
        for view in by_platform(reports, undone_failures(session)):
            for model in reversed(view.models):
                on_platforms[model.name].append((view.platform, model))
    return page(request, "models", versions=versions, on_platforms=on_platforms)


@router.get("/rollouts")
def rollouts_page(request: Request, server: Server) -> Response:
    with server.database.read() as session:
        latest = session.exec(select(Rollout).order_by(col(Rollout.id).desc()).limit(SHOWN_ROLLOUTS)).all()
        return page(request, "rollouts", rollouts=[rollout_view(session, row, in_full=False) for row in latest])


@router.get("/rollouts/{rollout_id}")
def rollout_page(request: Request, server: Server, rollout_id: RowId, state: str = "") -> Response:
    with server.database.read() as session:
        rollout = rollout_view(session, get_rollout(session, rollout_id))
    waves: dict[int, Counter[str]] = defaultdict(Counter)
    for target in rollout.devices:
        waves[target.wave][target.state] += 1
    wanted = (target for target in rollout.devices if state in ("", target.state))
    targets = sorted(
        wanted, key=lambda t: (not t.failure, not t.waiting_for or t.state == "queued", not t.online, t.wave)
    )
    shown = {"targets": targets[:SHOWN_TARGETS], "more": len(targets[SHOWN_TARGETS:]), "state": state}
    return page(request, "rollout", rollout=rollout, waves=sorted(waves.items()), **shown)


@router.post("/rollouts/{rollout_id}/{command}")
def command_form(server: Server, rollout_id: RowId, command: Command, who: Changer) -> Response:
    with server.database.read() as session:
        require_not_held(session)
    command_rollout(rollout_id, command, server, who)
    return RedirectResponse(f"/rollouts/{rollout_id}", 303)
