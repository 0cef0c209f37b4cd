"""Decide what an action or an upgrade needs next, and how it has turned out."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from packaging.version import InvalidVersion, Version

from jetfleet_agent.config import Config
from jetfleet_agent.rules.switching import HELD, not_yet
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.gates import too_slow
from jetfleet_protocol.operations import ACTION, DONE, UPGRADE, Operation, OperationStatus, operation_failure
from jetfleet_protocol.status import FAILED, SERVING, Failure, ModelStatus, Past
from jetfleet_protocol.wording import rounded

Step = Literal["download", "install", "run"]
UNDER_WAY = ("installing", "running", "rebooting", "trying", "confirming", "going_back")


class Progress(Value):
    """The root helper's record of one operation. Agents of other releases read it too."""

    state: str  # one of UNDER_WAY, installed, done or failed
    exit_status: int | None = None
    output: str = ""
    failure: Failure | None = None
    boot: str = ""
    old_release: str = ""
    new_release: str = ""

    def but(self, state: str, **changes: object) -> "Progress":
        return self.model_copy(update=changes | {"state": state})


class Baseline(Value):
    """How a model served before the operation began."""

    digest: str
    past: Past | None


@dataclass(frozen=True)
class Situation:
    models: Mapping[str, ModelStatus]
    local_time: datetime
    held: bool
    online: bool
    blocker: str | None  # why what the models report may be about to change
    usable: bool


class Decision(NamedTuple):
    status: OperationStatus
    step: Step | None = None


def refusal(operation: Operation, config: Config, version: str) -> Failure | None:
    """Say why the device's owner, or the version that runs, does not allow an operation."""
    if operation.kind == ACTION and operation.name not in config.actions:
        return _refused(f"The device has no action {operation.name}.", "Its owner can list it in agent.toml.")
    if operation.kind == ACTION:
        return None
    if not (operation.kind == UPGRADE and operation.file and config.upgrades):
        return _refused("The device does not allow that.", "Its owner can set upgrades = true in agent.toml.")
    try:
        older = Version(operation.name) < Version(version)
    except InvalidVersion:
        return _refused(f"{operation.name} is not a version.", "Push the release again.")
    if older and not operation.downgrade:
        return _refused(f"It runs agent {version}, which is newer.", "To go back on purpose, add --allow-downgrade.")
    return None


def baselines(models: Mapping[str, ModelStatus]) -> dict[str, Baseline]:
    def past(status: ModelStatus) -> Past | None:
        health = status.health
        return Past(latency_ms=health.latency_ms, best_ms=health.best_ms, error_rate=0) if health else None

    return {name: Baseline(digest=s.digest, past=past(s)) for name, s in models.items() if s.state == SERVING}


def before_start(operation: Operation, installed: bool, downloaded: bool, situation: Situation) -> Decision:
    if operation.kind == UPGRADE and not installed:
        if downloaded:
            return Decision(OperationStatus(state="installing"), "install")
        return Decision(OperationStatus(state="downloading"), "download")
    reason = not_yet(operation, situation.local_time) or (HELD if situation.held else None)
    if not reason and operation.kind == UPGRADE and not situation.online:
        reason = "Waiting for the network, since the new agent must show that it connects."
    if reason:
        return Decision(OperationStatus(state="staged", detail=reason))
    return Decision(OperationStatus(state="running"), "run")


def after_start(
    operation: Operation, progress: Progress, before: Mapping[str, Baseline], situation: Situation
) -> OperationStatus:
    """An operation is done only once every model that served before it serves again, and within the gates."""
    state, detail, failure = progress.state, None, progress.failure
    if state == DONE:
        models = {name: status for name, status in situation.models.items() if name in before}
        down = [name for name, status in models.items() if status.state != SERVING]
        if situation.blocker:
            state, detail = "checking", situation.blocker
        elif failure := next(filter(None, (_harm(operation, n, before[n], situation) for n in models)), None):
            state = FAILED
        elif down:
            state, detail = "checking", f"Waiting for {', '.join(down)} to serve again."
    elif state in ("trying", "confirming", "going_back"):
        state, detail, failure = "running", "Going back." if failure else "Trying the new agent.", None
    result = progress.model_dump(include={"exit_status", "output"})
    return OperationStatus(state=state, detail=detail, failure=failure, **result)


def _harm(operation: Operation, name: str, before: Baseline, situation: Situation) -> Failure | None:
    status, remedy = situation.models[name], "`jetfleet device show` and `jetfleet device logs` say more."
    update = status.update
    if status.state != SERVING:
        # A failed update alone may be that of a newer version, while the active one is only being loaded or rebuilt.
        if status.state == FAILED and update and update.state == FAILED and (failure := update.failure):
            return operation_failure("not_serving", f"{name} no longer serves. {failure.cause}", failure.remedy)
        if status.state == "crashing" or not situation.usable:
            why = "It crashes." if situation.usable else "TensorRT does not work."
            return operation_failure("not_serving", f"{name} no longer serves. {why}", remedy)
    elif operation.gates and status.health and status.digest == before.digest:
        health = status.health.model_copy(update={"before": before.past})
        if (slow := too_slow(operation.gates, health)) and (times := health.latencies):
            cause = f"{name} takes {rounded(times[1])} ms {times[2]}, and took {rounded(times[0])} ms before."
            return operation_failure("slow", cause, slow.remedy)
    return None


def _refused(cause: str, remedy: str) -> Failure:
    return operation_failure("refused", cause, remedy)
