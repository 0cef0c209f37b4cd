"""Operator actions that decide which version a device is assigned."""

from jetfleet_server.auth.actions import Action
from jetfleet_server.devices.storage import get_device
from jetfleet_server.models.push import PushQueue
from jetfleet_server.rollouts import operations, pins, releases, removal, runner
from jetfleet_server.rollouts.operation_views import rebuild_view
from jetfleet_server.rollouts.views import plan_view, rollout_view
from jetfleet_server.schemas.operations import ActionRequest, ReleaseRequest, ReleaseView, UpgradeRequest
from jetfleet_server.schemas.rollout_state import Command
from jetfleet_server.schemas.rollouts import (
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


def plan_rollout(action: Action, request: RolloutRequest) -> PlanView:
    with action.audited(), action.server.database.read() as session:
        return plan_view(session, action.server.files, request)


def start_rollout(action: Action, request: RolloutRequest) -> RolloutView:
    with action.transaction() as session:
        rollout, is_new = runner.start_rollout(session, action.server.files, request, action.who)
        return rollout_view(session, rollout).model_copy(update={"joined": not is_new})


def command_rollout(action: Action, rollout_id: int, command: Command) -> RolloutView:
    with action.transaction() as session:
        return rollout_view(session, runner.command_rollout(session, rollout_id, command, action.who))


def start_rebuild(action: Action, request: RebuildRequest) -> ProgressView:
    with action.transaction() as session:
        return rebuild_view(session, operations.start_rebuild(session, request, action.who).rebuild or 0)


def plan_operation(action: Action, request: ActionRequest | UpgradeRequest) -> PlanView:
    with action.audited(), action.server.database.read() as session:
        return operations.Proposal(session, request).view()


def start_operation(action: Action, request: ActionRequest | UpgradeRequest) -> RolloutView:
    """An action runs only what the device's owner has listed, and an upgrade runs whatever was pushed."""
    with action.transaction("admin" if isinstance(request, UpgradeRequest) else "operator") as session:
        return rollout_view(session, operations.Proposal(session, request).start(action.who))


def push_release(action: Action, request: ReleaseRequest) -> ReleaseView:
    with action.audited("admin"):
        release = releases.take_upload(action.server.files, request.file)
        with action.server.database.write() as session:
            return releases.add_release(session, release)


def pin_device(action: Action, device_id: str, request: PinRequest) -> PinView:
    with action.transaction() as session:
        device = get_device(session, device_id)
        return PinView(rollout=pins.pin(session, action.server.files, device, request, action.who))


def unpin_device(action: Action, device_id: str, model: str) -> None:
    with action.transaction() as session:
        pins.unpin(session, get_device(session, device_id), model)


def undeploy_model(action: Action, name: str, request: UndeployRequest) -> UndeployView:
    with action.transaction() as session:
        return removal.undeploy(session, name, request.select, action.who, request.dry_run)


def prune_versions(action: Action, pushes: PushQueue, request: PruneRequest) -> PruneView:
    """Delete the files only after the commit, and while no push can be counting on them."""
    with action.audited(), pushes.place(), pushes.turn():
        with action.server.database.write() as session:
            view, orphans = removal.prune(session, request)
        action.server.files.drop(orphans)
    return view
