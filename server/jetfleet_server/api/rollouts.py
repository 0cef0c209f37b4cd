"""Routes about rollouts and rebuilds."""

from typing import Literal

from fastapi import APIRouter
from sqlmodel import col, select

from jetfleet_server.api.context import Operator, RowId, Server
from jetfleet_server.fleet import rebuilds, rollouts
from jetfleet_server.fleet.rollout_views import plan_view, rollout_view
from jetfleet_server.schemas import Campaign, PlanView, RebuildRequest, RolloutRequest, RolloutView
from jetfleet_server.store.tables import Rollout

router = APIRouter()

Command = Literal["pause", "resume", "approve", "activate", "cancel", "rollback"]


@router.post("/rollouts")
def start_rollout(request: RolloutRequest, server: Server, who: Operator) -> RolloutView:
    """Put a version on devices. Each keeps serving what it has until the new one has passed its check."""
    with server.database.write() as session:
        view = rollout_view(session, rollouts.start_rollout(session, server.files, request, who))
    server.controller.wake()
    return view


@router.post("/rollout-plans")
def plan_rollout(request: RolloutRequest, server: Server) -> PlanView:
    """What starting it would do. Nothing changes."""
    with server.database.read() as session:
        return plan_view(session, server.files, request)


@router.get("/rollouts")
def list_rollouts(server: Server) -> list[RolloutView]:
    """Oldest first."""
    with server.database.read() as session:
        every = session.exec(select(Rollout).order_by(col(Rollout.id))).all()
        return [rollout_view(session, rollout, in_full=False) for rollout in every]


@router.get("/rollouts/{rollout_id}")
def show_rollout(rollout_id: RowId, server: Server) -> RolloutView:
    """Its waves, devices, failures and timeline."""
    with server.database.read() as session:
        return rollout_view(session, rollouts.get_rollout(session, rollout_id))


@router.post("/rollouts/{rollout_id}/{command}")
def command_rollout(rollout_id: RowId, command: Command, server: Server, who: Operator) -> RolloutView:
    """Answers with the rollout as the command leaves it; devices follow afterwards."""
    with server.database.write() as session:
        view = rollout_view(session, rollouts.command_rollout(session, rollout_id, command, who))
    server.controller.wake()
    return view


@router.post("/rebuilds")
def start_rebuild(request: RebuildRequest, server: Server) -> Campaign:
    """Build engines afresh while the old ones serve. Offline devices do it when they return."""
    with server.database.write() as session:
        view = rebuilds.rebuild_view(session, rebuilds.start_rebuild(session, request).id)
    server.controller.wake()
    return view


@router.get("/rebuilds/{rebuild_id}")
def show_rebuild(rebuild_id: RowId, server: Server) -> Campaign:
    """How far each of its devices has come."""
    with server.database.read() as session:
        return rebuilds.rebuild_view(session, rebuild_id)
