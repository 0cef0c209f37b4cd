"""What the planner sees, and what it can ask for."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum

from jetfleet_agent.rules.engines import Baseline, Engine, Reversion, Route, Slot
from jetfleet_agent.rules.failures import Backoff
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.gates import Gates
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.quality import Scoring, Shadowing, ShadowReport
from jetfleet_protocol.status import Failure, Platform


class Loaded(Value):
    version: int
    build: str
    state: str
    reason: str = ""
    build_only: bool = False
    answers: int = 0  # since it was switched to
    errors: int = 0
    errors_in_a_row: int = 0
    bad_inputs: int = 0  # those of the errors that the request itself caused
    latency_ms: float | None = None
    before_ms: float | None = None  # what `predict` takes in the client, on each side of that
    after_ms: float | None = None
    crashes: int = 0  # of the serving process, while this engine was running
    hung: bool = False  # one of those was a kill, because an inference did not end


class Serving(Value):
    """The serving process's own account of itself."""

    pid: int
    fingerprint: str
    models: dict[str, Loaded]
    from_applications: int = 0  # requests so far

    def holds(self, name: str) -> Loaded | None:
        """Return the model if it is serving, or is only unloaded to make room for a swap."""
        loaded = self.models.get(name)
        return loaded if loaded and loaded.state in ("serving", "swapping") else None


@dataclass(frozen=True)
class Observed:
    platform: Platform
    files: Set[str]
    engines: Sequence[Engine]
    slots: Mapping[str, Slot]
    serving: Serving | None
    backoffs: Mapping[str, Backoff]
    blocker: str | None  # why no build may start now
    now: float
    local_time: datetime
    may_restart_serving: bool = True
    switch_held: bool = False
    probation_s: float = 0
    online: bool = False
    shadows: Mapping[str, ShadowReport] = field(default_factory=dict)  # by their steps' work


class Need(Enum):
    RESTORE = "restore"  # a model that was serving is down
    UPDATE = "update"
    SPARE = "spare"  # the last good version, in case of a rollback


@dataclass(frozen=True)
class _Attempted:
    """A step that can fail. Its attempts are counted under `work`."""

    manifest: Manifest
    work: str
    need: Need = field(default=Need.UPDATE, kw_only=True)


@dataclass(frozen=True)
class Download(_Attempted):
    file: File
    source: File | None = None  # held, and probably much like it


@dataclass(frozen=True)
class Build(_Attempted):
    route: Route
    rebuild: int
    fresh_timings: bool


@dataclass(frozen=True)
class Check(_Attempted):
    engine: Engine


@dataclass(frozen=True)
class Retime(_Attempted):
    engine: Engine
    active: Slot
    gates: Gates


@dataclass(frozen=True)
class Score(_Attempted):
    scoring: Scoring
    engines: Sequence[tuple[Manifest, Engine]]  # this version's and the active one's, unless they have their scores


@dataclass(frozen=True)
class Shadow(_Attempted):
    shadowing: Shadowing
    engine: Engine
    active: Manifest


@dataclass(frozen=True)
class Activate(_Attempted):
    engine: Engine
    baseline: Baseline | None = None
    going_back: bool = False  # what it replaces is then no last good version
    reversion: Reversion | None = None
    gates: Gates | None = None
    others: "tuple[Activate | Deactivate, ...]" = ()  # which happen in the same moment, or not at all

    @property
    def activations(self) -> "list[Activate]":
        return [self, *(other for other in self.others if isinstance(other, Activate))]


@dataclass(frozen=True)
class Deactivate:
    name: str


@dataclass(frozen=True)
class RestartServing:
    pid: int
    fingerprint: str


@dataclass(frozen=True)
class Wait:
    """Nothing can be done for this version now, and why."""

    manifest: Manifest
    state: str  # downloaded, staged, blocked, retrying or failed
    detail: str | None = None
    failure: Failure | None = None


Work = Download | Build | Check | Retime | Score | Shadow | Activate
Step = Work | Deactivate | RestartServing | Wait
