"""Routes about rollouts, pins, rebuilds, undeploying and pruning."""

from typing import Annotated

from fastapi import APIRouter, Query

from jetfleet_server.api.context import ApiAction, RowId, Server
from jetfleet_server.rollouts import service, views
from jetfleet_server.rollouts.operation_views import rebuild_view
from jetfleet_server.rollouts.storage import get_rollout
from jetfleet_server.schemas.rollout_state import Command
from jetfleet_server.schemas.rollouts import (
    Holder,
    PinRequest,
    PinView,
    PlanView,
    ProgressView,
    PruneRequest,
    PruneView,
    RebuildRequest,
    RolloutRequest,
    RolloutView,
    UndeployRequest,
    UndeployView,
)

router = APIRouter()


@router.post("/rollouts")
def start_rollout(request: RolloutRequest, action: ApiAction) -> RolloutView:
    """Put a version on devices. Each keeps serving what it has until the new one has passed its check.

    Repeating a request answers with the rollout that it started, with `joined` set, and starts no other.
    """
    return service.start_rollout(action, request)


@router.post("/rollout-plans")
def plan_rollout(request: RolloutRequest, action: ApiAction) -> PlanView:
    """Say what starting this rollout would do. Nothing changes."""
    return service.plan_rollout(action, request)


@router.get("/rollouts")
def list_rollouts(server: Server) -> list[RolloutView]:
    """List rollouts, oldest first."""
    with server.database.read() as session:
        return views.latest_rollouts(session)[::-1]


@router.get("/rollouts/{rollout_id}")
def show_rollout(rollout_id: RowId, server: Server) -> RolloutView:
    """Show a rollout's waves, devices, failures and timeline."""
    with server.database.read() as session:
        return views.rollout_view(session, get_rollout(session, rollout_id))


@router.post("/rollouts/{rollout_id}/{command}")
def command_rollout(rollout_id: RowId, command: Command, action: ApiAction) -> RolloutView:
    """Apply a command. The answer is the rollout as the command leaves it, and devices follow afterwards."""
    return service.command_rollout(action, rollout_id, command)


@router.post("/rebuilds")
def start_rebuild(request: RebuildRequest, action: ApiAction) -> ProgressView:
    """Build engines afresh while the old ones serve. Offline devices do it when they return."""
    return service.start_rebuild(action, request)


@router.get("/rebuilds/{rebuild_id}")
def show_rebuild(rebuild_id: RowId, server: Server) -> ProgressView:
    """Show how far each device of a rebuild has come."""
    with server.database.read() as session:
        return rebuild_view(session, rebuild_id)


@router.post("/devices/{device_id}/pins")
def pin_device(device_id: str, request: PinRequest, action: ApiAction) -> PinView:
    """Keep rollouts, rollbacks and undeploying off a device.

    `model` is NAME to keep that model as it is, NAME:VERSION to put that version there, or empty for all models.
    """
    return service.pin_device(action, device_id, request)


@router.delete("/devices/{device_id}/pins", status_code=204)
def unpin_device(device_id: str, action: ApiAction, model: str = "") -> None:
    """Let a device have the fleet's current version of `model` again, or of all models."""
    service.unpin_device(action, device_id, model)


@router.post("/models/{name}/undeploy")
def undeploy_model(name: str, request: UndeployRequest, action: ApiAction) -> UndeployView:
    """Stop serving a model, also on devices that enrol later. Its versions stay, and a rollout brings it back."""
    return service.undeploy_model(action, name, request)


@router.get("/models/{name}/holders")
def list_holders(name: str, server: Server, select: Annotated[list[str] | None, Query()] = None) -> list[Holder]:
    """List the devices that are not seen without this model, and why. An undeploy is done when none is left."""
    with server.database.read() as session:
        return views.holders(session, name, select or ())


@router.post("/prunings")
def prune_versions(request: PruneRequest, server: Server, action: ApiAction) -> PruneView:
    """Delete versions that no device has, waits for, or would roll back to."""
    return service.prune_versions(action, server.pushes, request)
