"""The devices of actions, upgrades and rebuilds as operators see them."""

import time
from collections import Counter
from collections.abc import Sequence

from sqlmodel import Session, select

from jetfleet_protocol.operations import Operation
from jetfleet_protocol.status import Failure
from jetfleet_server.core.errors import NotFound
from jetfleet_server.rollouts.descriptions import waiting_for
from jetfleet_server.rollouts.operation_parts import RebuildPart, reported
from jetfleet_server.rollouts.operations import ALL_MODELS_NAME
from jetfleet_server.rollouts.rules.operations import REBUILD, overall
from jetfleet_server.schemas.rollout_state import BACK, PENDING, QUEUED, SKIPPED
from jetfleet_server.schemas.rollouts import ProgressView, TargetView
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.rollouts import Rollout, Target


def subject_of(rollout: Rollout, operation: Operation) -> str:
    if operation.kind != REBUILD:
        return str(operation)
    return f"rebuild {rollout.rebuild}" + f" ({operation.name})" * (operation.name != ALL_MODELS_NAME)


def target_view(device: Device, model: str, state: str, failure: Failure | None) -> TargetView:
    report = device.report()
    return TargetView(
        device=device.id,
        model=model,
        state=state,
        online=device.online,
        platform=str(report.platform) if report and report.platform else None,
        status=report.models.get(model) if report else None,
        failure=failure,
    )


def operation_targets(
    rollout: Rollout, operation: Operation, rows: Sequence[tuple[Target, Device]]
) -> list[TargetView]:
    policy, run, views = rollout.policy(), rollout.run(), []
    for target, device in rows:
        member = target.member()
        result = member.result or reported(device, operation)
        detail = waiting_for(policy, run, member, None, device.online, time.time())
        if result and not result.final and device.online and (detail == "starting" or member.phase == BACK):
            detail = result.detail or result.state
        detail = {"its turn to download": "its turn", "going back": "stopping"}.get(detail, detail)
        left_out = "pinned, or does not allow it" * (member.state == SKIPPED and not device.revoked_at)
        more = {"wave": member.wave + 1, "waiting_for": detail, "result": result, "left_out": left_out}
        views.append(target_view(device, "", member.state, member.failure).model_copy(update=more))
    return views


def rebuild_view(session: Session, number: int) -> ProgressView:
    """Show a rebuild by its own number, with a row for each engine."""
    rollout = session.exec(select(Rollout).where(Rollout.rebuild == number)).first()
    if not (rollout and (operation := rollout.operation())):
        raise NotFound(f"There is no rebuild {number}.", "Start one with `jetfleet rebuild`.")
    part, views = RebuildPart(session, rollout, None, operation), []
    for target, device in part.rows.values():
        for model, engine in part.engines(target, device, target.member()).items():
            view = target_view(device, model, engine.state, engine.failure)
            if engine.state in (QUEUED, PENDING):
                update = view.status.update if view.status else None
                doing = (update.detail if update.state in ("blocked", "staged") else update.state) if update else None
                view = view.model_copy(update={"waiting_for": (doing or engine.state) if device.online else "offline"})
            views.append(view)
    counts = Counter(view.state for view in views)
    return ProgressView(id=number, state=overall(counts), created_at=rollout.created_at, counts=counts, devices=views)
