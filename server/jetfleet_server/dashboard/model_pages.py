"""Models and rollouts."""

from collections import defaultdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from jetfleet_server.api.context import RowId, Server
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.sign_in import FormAction
from jetfleet_server.devices.views import model_totals
from jetfleet_server.models.storage import list_versions
from jetfleet_server.models.views import version_view
from jetfleet_server.rollouts import service, views
from jetfleet_server.schemas.rollout_state import Command

router = APIRouter()

SHOWN_ROLLOUTS = 100
SHOWN_TARGETS = 50


@router.get("/models")
def models_page(request: Request, server: Server) -> Response:
    versions, on_platforms = defaultdict(list), defaultdict(list)
    with server.database.read() as session:
        for version in sorted(list_versions(session, None), key=lambda row: (row.name, -row.version)):
            versions[version.name].append(version_view(session, version, {}, set()))
    totals = model_totals(server.database)
    for platform, models in totals.platforms:
        for model in reversed(models):
            on_platforms[model.name].append((platform, model))
    return page(request, "models", versions=versions, on_platforms=on_platforms, serving=totals.serving)


@router.get("/rollouts")
def rollouts_page(request: Request, server: Server) -> Response:
    with server.database.read() as session:
        return page(request, "rollouts", rollouts=views.latest_rollouts(session, SHOWN_ROLLOUTS))


@router.get("/rollouts/{rollout_id}")
def rollout_page(request: Request, server: Server, rollout_id: RowId, state: str = "") -> Response:
    shown = views.rollout_page(server.database, rollout_id, state, SHOWN_TARGETS)
    return page(request, "rollout", state=state, **shown._asdict())


@router.post("/rollouts/{rollout_id}/{command}", status_code=303)
def command_form(rollout_id: RowId, command: Command, action: FormAction) -> Response:
    service.command_rollout(action, rollout_id, command)
    return RedirectResponse(f"/rollouts/{rollout_id}", 303)
