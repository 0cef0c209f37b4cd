"""Operator actions that decide which version a device is assigned."""

from collections.abc import Sequence
from typing import TypeVar

from sqlmodel import col, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.operations import UPGRADE
from jetfleet_server.auth.actions import Action, on
from jetfleet_server.devices.storage import get_device, select_devices
from jetfleet_server.models.push import PushQueue
from jetfleet_server.models.storage import find_version
from jetfleet_server.rollouts import operations, pins, pruning, releases, removal, runner
from jetfleet_server.rollouts.assignments import EVERY_MODEL, partners_of, parts_of
from jetfleet_server.rollouts.operation_views import rebuild_view
from jetfleet_server.rollouts.rules.operations import REBUILD
from jetfleet_server.rollouts.views import plan_view, rollout_view
from jetfleet_server.schemas.auth import Role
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
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Pin, Rollout

View = TypeVar("View", bound=ProgressView)

ADVANCING = ("approve", "activate", "resume")


def plan_rollout(action: Action, request: RolloutRequest) -> PlanView:
    with _about(action, "Preview a rollout of", request).audited(), action.server.database.read() as session:
        return plan_view(session, action.server.files, request)


def start_rollout(action: Action, request: RolloutRequest) -> RolloutView:
    with _about(action, "Start a rollout of", request).transaction() as session:
        for version in runner.requested_versions(session, request) if request.supersede else ():
            action.also_affects(partners_of(session, version.name, only_under_way=True))
        rollout, is_new = runner.start_rollout(session, action.server.files, request, action.who)
        return _reaching(action, rollout_view(session, rollout).model_copy(update={"joined": not is_new}))


def command_rollout(action: Action, rollout_id: int, command: Command, wave: int | None = None) -> RolloutView:
    with action.server.database.read() as session:
        rollout = session.get(Rollout, rollout_id)
        parts = parts_of(session, rollout) if rollout else ()
        models = [session.get_one(ModelVersion, part.version_id).name for part in parts if part.version_id]
        operation = rollout.operation() if rollout else None
    if operation and operation.kind == REBUILD and operation.name != operations.ALL_MODELS_NAME:
        models = [operation.name]
    # Any operator may stop an upgrade, but only an admin may take it to more devices.
    role: Role = "admin" if operation and operation.kind == UPGRADE and command in ADVANCING else "operator"
    verb = "Roll back" if command == "rollback" else command.capitalize()
    action.to(f"{verb} rollout {rollout_id}", None if parts and not models else models)
    with action.transaction(role) as session:
        return _reaching(
            action, rollout_view(session, runner.command_rollout(session, rollout_id, command, action.who, wave))
        )


def start_rebuild(action: Action, request: RebuildRequest) -> ProgressView:
    action.to(
        f"Rebuild {request.model or 'every model'} {on(request.select)}", [request.model] if request.model else None
    )
    with action.transaction() as session:
        number = operations.start_rebuild(session, request, action.who).rebuild
        return _reaching(action, rebuild_view(session, number or 0))


def plan_operation(action: Action, request: ActionRequest | UpgradeRequest) -> PlanView:
    with _about(action, "Preview a rollout of", request).audited(), action.server.database.read() as session:
        return operations.Proposal(session, request).view()


def start_operation(action: Action, request: ActionRequest | UpgradeRequest) -> RolloutView:
    """An action runs only what the device's owner has listed, and an upgrade runs whatever was pushed."""
    role: Role = "admin" if isinstance(request, UpgradeRequest) else "operator"
    with _about(action, "Start a rollout of", request).transaction(role) as session:
        return _reaching(action, rollout_view(session, operations.Proposal(session, request).start(action.who)))


def push_release(action: Action, request: ReleaseRequest) -> ReleaseView:
    with action.to(f"Push the agent's release {request.file.name}").audited("admin"):
        release = releases.take_upload(action.server.files, request.file)
        with action.server.database.write() as session:
            return releases.add_release(session, release)


def _about(action: Action, verb: str, request: RolloutRequest | ActionRequest | UpgradeRequest) -> Action:
    models = None
    if isinstance(request, RolloutRequest):
        what = " and ".join(models := [request.model, *request.together])
    else:
        what = f"agent {request.version}" if isinstance(request, UpgradeRequest) else f"the action {request.name}"
    return action.to(f"{verb} {what} {on(request.select)}" + f": {request.note}" * bool(request.note), models)


def _reaching(action: Action, view: View) -> View:
    action.reaches(target.device for target in view.devices)
    return view


def pin_device(action: Action, device_id: str, request: PinRequest) -> PinView:
    action.to(
        f"Pin {request.model or 'every model'} on {device_id}", [request.model] if request.model else None, [device_id]
    )
    with action.transaction() as session:
        device = get_device(session, device_id)
        if request.model:
            action.also_affects(partners_of(session, find_version(session, request.model).name, only_under_way=True))
        return PinView(rollout=pins.pin(session, action.server.files, device, request, action.who))


def unpin_device(action: Action, device_id: str, model: str) -> None:
    action.to(f"Unpin {model or 'every model'} on {device_id}", [model] if model else None, [device_id])
    with action.transaction() as session:
        pins.unpin(session, get_device(session, device_id), model)


def set_pins(action: Action, selectors: Sequence[str], model: str, pinned: bool) -> int:
    """Pin or unpin all selected devices or none, and return how many."""
    action.to(f"{'Pin' if pinned else 'Unpin'} {model or 'every model'} {on(selectors)}", [model] if model else None)
    with action.transaction() as session:
        action.also_affects(partners_of(session, model.partition(":")[0], only_under_way=True) if pinned else ())
        of_model = [col(Pin.model).in_([model, EVERY_MODEL])] if model else []
        holders = set(session.exec(select(Pin.device_id).where(*of_model)))
        if not (devices := [d for d in select_devices(session, selectors) if pinned or d.id in holders]):
            raise JetfleetError("None of these devices is pinned.")
        action.reaches(device.id for device in devices)
        for device in devices:
            if pinned:
                pins.pin(session, action.server.files, device, PinRequest(model=model), action.who)
            else:
                pins.unpin(session, device, model)
        return len(devices)


def undeploy_model(action: Action, name: str, request: UndeployRequest) -> UndeployView:
    action.to(f"{'Preview undeploying' if request.dry_run else 'Undeploy'} {name} {on(request.select)}", [name])
    with action.transaction() as session:
        action.also_affects(partners_of(session, find_version(session, name).name, only_under_way=False))
        action.reaches((view := removal.undeploy(session, name, request.select, action.who, request.dry_run)).devices)
        return view


def prune_versions(action: Action, pushes: PushQueue, request: PruneRequest) -> PruneView:
    """Delete the files only after the commit, and while no push can be counting on them."""
    what = f"{'Preview pruning' if request.dry_run else 'Prune'} {request.model or 'every model'}"
    with action.to(what, [request.model] if request.model else None).audited(), pushes.place(), pushes.turn():
        with action.server.database.write() as session:
            view, orphans = pruning.prune(session, request)
        action.server.files.drop(orphans)
    return view
