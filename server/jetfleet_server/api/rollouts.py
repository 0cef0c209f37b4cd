"""Routes about rollouts and rebuilds."""

from fastapi import APIRouter
from sqlmodel import col, select

from jetfleet_server.api.context import RowId, Server
from jetfleet_server.fleet import rebuilds, rollouts
from jetfleet_server.schemas import Campaign, RebuildRequest, RolloutRequest, RolloutView
from jetfleet_server.store.tables import Rollout

router = APIRouter()


@router.post("/rollouts")
def start_rollout(request: RolloutRequest, server: Server) -> RolloutView:
    with server.database.write() as session:
        view = rollouts.rollout_view(session, rollouts.start_rollout(session, server.files, request))
    server.controller.wake()
    return view


@router.get("/rollouts")
def list_rollouts(server: Server) -> list[RolloutView]:
    with server.database.read() as session:
        every = session.exec(select(Rollout).order_by(col(Rollout.id))).all()
        return [rollouts.rollout_view(session, rollout, with_devices=False) for rollout in every]


@router.get("/rollouts/{rollout_id}")
def show_rollout(rollout_id: RowId, server: Server) -> RolloutView:
    with server.database.read() as session:
        return rollouts.rollout_view(session, rollouts.get_rollout(session, rollout_id))


@router.post("/rebuilds")
def start_rebuild(request: RebuildRequest, server: Server) -> Campaign:
    with server.database.write() as session:
        view = rebuilds.rebuild_view(session, rebuilds.start_rebuild(session, request).id)
    server.controller.wake()
    return view


@router.get("/rebuilds/{rebuild_id}")
def show_rebuild(rebuild_id: RowId, server: Server) -> Campaign:
    with server.database.read() as session:
        return rebuilds.rebuild_view(session, rebuild_id)
