"""Put an action, an upgrade or a rebuild in the terms of a model, so that the same rules move it through its waves."""

from collections.abc import Mapping

from jetfleet_protocol.operations import DONE, OperationStatus
from jetfleet_protocol.status import FAILED, SERVING, Failure, ModelStatus, Update
from jetfleet_server.schemas.rollout_state import (
    CANCELLED,
    PENDING,
    QUEUED,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    SUPERSEDED,
    EngineOutcome,
)

REBUILD = "rebuild"
LIKE_A_MODEL = {"installing": "building", "staged": "staged", "downloading": "downloading", "queued": "queued"}
WAITING = ("blocked", "staged", "retrying")


def of_operation(digest: str, status: OperationStatus | None) -> ModelStatus | None:
    if status is None:
        return None
    if status.final:
        return _ended(digest, None if status.state == DONE else status.failure)
    return _under_way(LIKE_A_MODEL.get(status.state, "activating"))


def has_begun(status: OperationStatus | None) -> bool:
    """Downloading, and installing beside the running release, change nothing yet."""
    return status is not None and status.state not in LIKE_A_MODEL


def of_rebuild(digest: str, engines: Mapping[str, EngineOutcome], only_waits: bool) -> ModelStatus:
    """A device that only waits is "staged", which gives its place among those that build at once to another."""
    if any(engine.state == PENDING for engine in engines.values()):
        return _under_way("staged" if only_waits else "queued")
    return _ended(digest, next((engine.failure for engine in engines.values() if engine.failure), None))


def engine_outcome(status: ModelStatus | None, digest: str, rebuild: int) -> EngineOutcome:
    """Decide how one engine's rebuild stands. `status` must be from a report under the document that asked for it."""
    if status and status.state == SERVING and status.digest == digest and status.rebuild >= rebuild:
        return EngineOutcome(state=SUCCEEDED)
    if status and status.update and status.update.state == FAILED and status.update.failure:
        return EngineOutcome(state=FAILED, failure=status.update.failure)
    return EngineOutcome(state=PENDING)


def overall(states: Mapping[str, int]) -> str:
    if states.keys() & {QUEUED, PENDING}:
        return RUNNING
    return next((state for state in (FAILED, CANCELLED, SUPERSEDED, SKIPPED) if state in states), SUCCEEDED)


def _ended(digest: str, failure: Failure | None) -> ModelStatus:
    return _under_way(FAILED, failure) if failure else ModelStatus(version=0, digest=digest, state=SERVING)


def _under_way(state: str, failure: Failure | None = None) -> ModelStatus:
    return ModelStatus(version=0, digest="", state=state, update=Update(version=0, state=state, failure=failure))
