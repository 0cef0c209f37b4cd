"""What a device's status means for a rollout or rebuild. Success is only ever what is seen serving."""

from collections.abc import Iterable

from jetfleet_protocol.status import FAILED, SERVING, ModelStatus

QUEUED, PENDING, SUCCEEDED, SUPERSEDED, RUNNING = "queued", "pending", "succeeded", "superseded", "running"


def outcome(status: ModelStatus | None, digest: str, rebuild: int = 0) -> str:
    """`status` must come from a report that was made under the document in question."""
    if status is None:
        return PENDING
    if status.state == SERVING and status.digest == digest and status.rebuild >= rebuild:
        return SUCCEEDED
    return FAILED if status.update and status.update.state == FAILED else PENDING


def overall(states: Iterable[str]) -> str:
    present = set(states)
    if present & {QUEUED, PENDING}:
        return RUNNING
    return next((state for state in (FAILED, SUPERSEDED) if state in present), SUCCEEDED)
