"""What a rollout can ask of a device besides serving a model: to run an action, or to upgrade its agent."""

from typing import Final, Literal

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.gates import Gates
from jetfleet_protocol.manifest import File
from jetfleet_protocol.names import Name
from jetfleet_protocol.status import FAILED, Bounded, Failure

ACTION: Final = "action"
UPGRADE: Final = "upgrade"
HELPER = "helper"  # the capability of an agent whose root helper is installed
DONE = "done"
MAX_OPERATIONS = 16  # in one document
MAX_ACTIONS = 64

OperationFailure = Literal["refused", "action_failed", "unknown", "not_installed", "went_back", "not_serving", "slow"]


class Operation(Value):
    id: Name  # random, so that a restored server cannot give it out again
    kind: str
    name: str  # of the action, or the agent's version
    file: File | None = None
    downgrade: bool = False
    phase: str = ""  # this and the next three are as in an assignment
    window: str | None = None
    zone: str | None = None
    gates: Gates | None = None

    def __str__(self) -> str:
        return f"agent {self.name}" if self.kind == UPGRADE else f"the action {self.name}"


class OperationStatus(Bounded):
    state: str  # queued, downloading, installing, staged, running, rebooting, checking, done or failed
    detail: str | None = None
    exit_status: int | None = None
    output: str = ""  # its end
    failure: Failure | None = None

    @property
    def final(self) -> bool:
        return self.state in (DONE, FAILED)


def operation_failure(kind: OperationFailure, cause: str, remedy: str) -> Failure:
    return Failure(kind=kind, cause=cause[:2000], remedy=remedy)


def capability_for(kind: str, name: str) -> str:
    """Name what a device reports when its owner allows the operation."""
    return f"{ACTION}:{name}" if kind == ACTION else kind
