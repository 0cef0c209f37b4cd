"""Start rollouts of actions, upgrades and rebuilds."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from packaging.version import InvalidVersion, Version
from sqlmodel import Session, col, func, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.messages import SERVE, TRIAL
from jetfleet_protocol.operations import ACTION, HELPER, UPGRADE, Operation, capability_for
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import Conflict
from jetfleet_server.devices.rules.selectors import joined
from jetfleet_server.devices.storage import select_devices
from jetfleet_server.models.storage import find_version
from jetfleet_server.rollouts.operation_parts import pinned_devices
from jetfleet_server.rollouts.releases import find_release
from jetfleet_server.rollouts.rules import waves
from jetfleet_server.rollouts.rules.operations import REBUILD
from jetfleet_server.rollouts.runner import columns, set_going, take_over, volunteers
from jetfleet_server.rollouts.sites import groups_of, planned_windows, zone_refusals
from jetfleet_server.schemas.operations import ActionRequest, OperationRequest, UpgradeRequest
from jetfleet_server.schemas.rollout_policy import MOST_WITHOUT_CANARY, YEAR_S, Policy
from jetfleet_server.schemas.rollout_state import EngineOutcome, Observation, Turn
from jetfleet_server.schemas.rollouts import PlannedDevice, PlanView, RebuildRequest, Refusal
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.rollouts import Assignment, Rollout, Target

MAX_REBUILD = 1 << 31
REBOOT_GRACE_S = 600
ALL_MODELS_NAME = "all"
SKIP = "To go on without them, add --skip-unable."


class Proposal:
    """An action or an upgrade as it would start."""

    def __init__(self, session: Session, request: ActionRequest | UpgradeRequest) -> None:
        self._session, self._request = session, request
        if isinstance(request, ActionRequest):
            self._operation = _new(ACTION, request.name)
        else:
            release = find_release(session, request.version)
            self._operation = _new(UPGRADE, release.version, file=release.file(), downgrade=request.allow_downgrade)
        self._devices = select_devices(session, request.select)
        pinned = pinned_devices(session)
        obstacles = list(_obstacles(self._operation, [device for device in self._devices if device.id not in pinned]))
        left_out = pinned | {device for _, devices in obstacles for device in devices}
        self._policy = _for_operation(request, len({device.id for device in self._devices} - left_out))
        self._turn = _first_turn(self._policy, self._devices, left_out)
        is_empty = not any(member.open for member in self._turn.members)
        self._refusals = [conflict for conflict, _ in obstacles if is_empty or not request.skip_unable]
        self._refusals += zone_refusals(self._policy, [d for d in self._devices if d.id not in left_out])
        if is_empty and not self._refusals:
            self._refusals.append(Conflict("Every selected device is pinned.", "`jetfleet device unpin` releases one."))

    def start(self, who: str) -> Rollout:
        if self._refusals:
            raise self._refusals[0]
        file = self._operation.file
        more = {"file_sha256": file and file.sha256, **columns(joined(self._request.select), self._policy, self._turn)}
        older = _open_upgrades(self._session) if self._operation.kind == UPGRADE else []
        rollout = _begin(self._session, self._operation, self._turn, who, more | {"note": self._request.note})
        # An offline device would otherwise install the earlier release when it returns, and perhaps last.
        take_over(self._session, older, rollout, self._turn, who)
        return rollout

    def view(self) -> PlanView:
        waves_of = {member.device: member.wave + 1 for member in self._turn.members if member.open}
        size = self._operation.file.size if self._operation.file else 0
        planned = [
            PlannedDevice(
                device=device.id,
                wave=waves_of.get(device.id),
                online=device.online,
                platform=str(report.platform) if (report := device.report()) and report.platform else None,
                bytes=size * (device.id in waves_of),
            )
            for device in self._devices
        ]
        return PlanView(
            kind=self._operation.kind,
            model=str(self._operation),
            verdict="",
            policy=self._policy,
            canary_soak_s=self._policy.canary_soak_s,
            devices=planned,
            wave_names=self._turn.run.wave_names,
            windows=planned_windows(self._policy, [device for device in self._devices if device.id in waves_of]),
            refusals=[Refusal(cause=each.cause, remedy=each.remedy) for each in self._refusals],
        )


def start_rebuild(session: Session, request: RebuildRequest, who: str) -> Rollout:
    query = select(Assignment).where(col(Assignment.phase).in_([TRIAL, SERVE]))
    if request.model:
        query = query.where(Assignment.model == find_version(session, request.model).name)
    engines: dict[str, dict[str, EngineOutcome]] = defaultdict(dict)
    for assignment in session.exec(query):
        engines[assignment.device_id][assignment.model] = EngineOutcome()
    if not (devices := [device for device in select_devices(session, request.select) if device.id in engines]):
        raise JetfleetError(
            f"None of the selected devices is assigned {request.model or 'a model'}.", "Start a rollout instead."
        )
    policy = Policy(max_failures="100%", max_downloads=request.at_once, offline_grace_s=0, deadline_s=YEAR_S)
    turn = _first_turn(policy, devices, set())
    turn = turn._replace(members=[member.but(engines=engines[member.device]) for member in turn.members])
    more = {"rebuild": _latest_rebuild(session, devices) + 1, **columns(joined(request.select), policy, turn)}
    return _begin(session, _new(REBUILD, request.model or ALL_MODELS_NAME), turn, who, more)


def _open_upgrades(session: Session) -> list[Rollout]:
    unfinished = col(Rollout.id).in_(select(Target.rollout_id).where(Target.open))
    rollouts = session.exec(select(Rollout).where(col(Rollout.operation_json).is_not(None), unfinished))
    return [rollout for rollout in rollouts if (operation := rollout.operation()) and operation.kind == UPGRADE]


def _latest_rebuild(session: Session, devices: Sequence[Device]) -> int:
    """After a restore, devices know of rebuilds that the server has forgotten, and a new one must not look done."""
    reported = (status.rebuild for d in devices if (report := d.report()) for status in report.models.values())
    stored = (session.exec(select(func.max(column))).one() or 0 for column in (Rollout.rebuild, Assignment.rebuild))
    return max(*stored, min(MAX_REBUILD, max(reported, default=0)))


def _new(kind: str, name: str, **more: Any) -> Operation:
    return Operation(id=secrets.token_hex(8), kind=kind, name=name, **more)


def _for_operation(request: OperationRequest, devices: int) -> Policy:
    """Nothing can be rolled back, so even two devices start with a canary. A device gets time to reboot."""
    policy = request.policy.for_fleet(MOST_WITHOUT_CANARY + 1 if devices > 1 else 1)
    if policy.quality.shadow_s or policy.min_requests or policy.max_builds:
        raise JetfleetError("A shadow, min_requests and max_builds apply only to models.", "Leave them out.")
    if "offline_grace_s" in request.policy.model_fields_set:
        return policy
    return policy.model_copy(update={"offline_grace_s": REBOOT_GRACE_S})


def _first_turn(policy: Policy, devices: Sequence[Device], left_out: set[str]) -> Turn:
    seen = {
        d.id: Observation(d.reachable, bool(d.serving), platform=d.fingerprint or "", pinned=d.id in left_out)
        for d in devices
    }
    turn = waves.first_turn(policy, seen, volunteers(devices), time.time(), groups_of(policy, devices))
    return turn._replace(run=turn.run.model_copy(update={"reversible": False}))


def _begin(session: Session, operation: Operation, turn: Turn, who: str, more: dict[str, Any]) -> Rollout:
    session.add(rollout := Rollout(operation_json=operation.model_dump_json(), standing=False, **more))
    session.flush()
    set_going(session, [rollout], turn, who)
    return rollout


def _obstacles(operation: Operation, devices: Sequence[Device]) -> Iterator[tuple[Conflict, list[str]]]:
    """Find the devices that would refuse. They judge for themselves too, so this only says it sooner."""
    reports = {device.id: report for device in devices if (report := device.report())}
    if operation.kind == UPGRADE:
        reports = {name: report for name, report in reports.items() if report.agent_version != operation.name}
    if old := [name for name, report in reports.items() if HELPER not in report.capabilities]:
        cause = f"The agent on {some(old)} has no root helper, so it takes neither actions nor upgrades."
        yield Conflict(cause, f"Run `sudo systemd/install` there once, from a checkout of this release. {SKIP}"), old
    able = {name: report for name, report in reports.items() if name not in old}
    needed = capability_for(operation.kind, operation.name)
    if unwilling := [name for name, report in able.items() if needed not in report.capabilities]:
        setting = "upgrades = true" if operation.kind == UPGRADE else f"[actions.{operation.name}]"
        cause = f"agent.toml on {some(unwilling)} does not have {setting}."
        listed = sorted({c.split(":")[1] for r in able.values() for c in r.capabilities if c.startswith(f"{ACTION}:")})
        known = f"The selected devices list {some(listed)}. " * bool(listed and operation.kind == ACTION)
        yield Conflict(cause, f"{known}Only a device's owner can add it, and then restart the agent. {SKIP}"), unwilling
    if operation.kind == UPGRADE and not operation.downgrade:
        newer = [name for name, report in able.items() if _is_newer(report.agent_version, operation.name)]
        if newer:
            cause = f"The agent on {some(newer)} is newer than {operation.name}."
            yield Conflict(cause, f"To go back on purpose, add --allow-downgrade. {SKIP}"), newer


def _is_newer(version: str, than: str) -> bool:
    with suppress(InvalidVersion):
        return Version(version) > Version(than)
    return False
