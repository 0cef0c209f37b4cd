"""Every MQTT message. Each may be lost, so each is repeated until its effect is seen."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, ValidationError, model_validator

from jetfleet_client.vision.tasks import TASKS
from jetfleet_protocol.capabilities import CAPABILITIES
from jetfleet_protocol.encoding import Message, Value
from jetfleet_protocol.enrolment import Trust
from jetfleet_protocol.gates import Gates
from jetfleet_protocol.jobs import MAX_JOBS, Capturing, Job, JobStatus, Reporting, Thresholds
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.names import Name, Sha256
from jetfleet_protocol.operations import MAX_OPERATIONS, Operation, OperationStatus
from jetfleet_protocol.quality import Scoring, Shadowing
from jetfleet_protocol.status import Bounded, CacheStatus, Finding, ModelStatus, Platform
from jetfleet_protocol.telemetry import MAX_MODELS
from jetfleet_protocol.textfiles import describe
from jetfleet_protocol.topics import SHARDS

MAX_CHUNK_BYTES = 256 << 10
MAX_RECORDS = 500
SHORT = 16  # characters by which a key or a digest is named in a report
DROPPED = "dropped"  # the kind of a record that only marks where a stream ended
FILES_STREAM = ".files"  # ends the name of a stream that holds the results of folders and video files
CAPTURES_STREAM = f".captures{FILES_STREAM}"  # and of one that holds captured frames, which are never dropped either
DEFAULT_TELEMETRY_INTERVAL_S = 300

# How far a device may go with an assignment. On trial it serves, and reports its health as that changes.
DOWNLOAD, BUILD, SHADOW, TRIAL, SERVE = "download", "build", "shadow", "trial", "serve"

Counter = Annotated[int, Field(ge=0, lt=1 << 62)]
Seconds = Annotated[float, Field(ge=0, lt=1e10)]


class Position(NamedTuple):
    """The order of a device's documents. A restored server goes on with a higher epoch."""

    epoch: Annotated[int, Field(ge=0, lt=1 << 60)]
    generation: Counter


# From the server.


class Assignment(Value):
    manifest: Manifest
    rebuild: int = 0  # an engine built under a lower number is built again
    phase: str = SERVE
    window: str | None = None  # it may switch only then
    zone: str | None = None  # of the window; with none, the device's own
    rollout: int = 0  # a version that the device gave up is tried again under another number
    rollback: bool = False  # what this replaces is no last good version
    gates: Gates | None = None  # the device holds the version to them through its probation
    together: tuple[Name, ...] = ()  # models with which it switches at once, if their assignments name it too
    scoring: Scoring | None = None
    shadowing: Shadowing | None = None
    needs: tuple[str, ...] = ()  # the capabilities without which an agent would ignore one of its settings

    @model_validator(mode="after")
    def _can_be_honoured(self) -> "Assignment":
        if lacking := sorted(set(self.needs) - CAPABILITIES.keys()):
            raise ValueError(f"it needs {', '.join(lacking)}")
        if self.manifest.task.kind not in TASKS:
            raise ValueError(f"its task is {self.manifest.task.kind}")
        return self


class UnreadableAssignment(Value):
    """An assignment that this release cannot read or honour, by the fields that every release has."""

    name: Name
    version: Counter
    digest: Sha256
    problem: str


class Desired(Message):
    """Everything that one device should run. Signed."""

    kind: ClassVar[str] = "desired"
    device: Name
    position: Position
    models: tuple[Assignment, ...]
    jobs: tuple[Job, ...] = ()
    reporting: tuple[Reporting, ...] = ()
    capturing: tuple[Capturing, ...] = ()
    thresholds: tuple[Thresholds, ...] = ()
    operations: tuple[Operation, ...] = Field(default=(), max_length=MAX_OPERATIONS)
    trust: Trust | None = None
    telemetry_interval_s: float = Field(default=DEFAULT_TELEMETRY_INTERVAL_S, ge=0.1)
    unreadable: tuple[UnreadableAssignment, ...] = Field(default=(), exclude=True)  # never sent

    @model_validator(mode="before")
    @classmethod
    def _each_assignment_alone(cls, document: Any) -> Any:
        """Set aside the assignments that cannot be read, so that the rest of the document still holds."""
        if not (isinstance(document, dict) and isinstance(document.get("models"), list)):
            return document
        models, unreadable = [], []
        for given in document["models"]:
            try:
                models.append(Assignment.model_validate(given))
            except ValidationError as error:
                if not (isinstance(given, dict) and isinstance(given.get("manifest"), dict)):
                    raise
                unreadable.append(given["manifest"] | {"problem": describe(error)[:500]})
        return document | {"models": models, "unreadable": unreadable}


class Hello(Message):
    """Asks for a fresh status, at a random moment within the spread."""

    kind: ClassVar[str] = "hello"
    spread_s: float = Field(default=0, ge=0, le=600)
    shards: tuple[int, ...] | None = None  # only devices in these


class Ack(Message):
    """Acknowledges a status or records. It is sent only after the server has committed them."""

    kind: ClassVar[str] = "ack"
    server_time: datetime
    status: int | None = None
    stream: str | None = None
    sequence: int | None = None
    show_document: bool = False  # a restored server wants to see what it signed
    stand_back: str | None = None  # a run that shares its identity with an older one


class Chunk(Message):
    """Carries a piece of a file as its attachment, or the reason why not."""

    kind: ClassVar[str] = "chunk"
    sha256: Sha256
    offset: Counter
    refusal: str | None = None


class Offer(Message):
    """Names a patch from which a file can be made with fewer bytes, if there is one."""

    kind: ClassVar[str] = "offer"
    sha256: Sha256
    patch: File | None = None
    source: Sha256 | None = None  # to which the patch applies


class Request(Message):
    """Asks a device to act. It is signed, and bound to one connection so that it cannot be replayed later."""

    kind: ClassVar[str] = "request"
    device: Name
    session: str
    id: Name
    action: str  # one of the device's capabilities
    model: Name | None = None
    with_tensors: bool = False
    expires_in_s: float
    shard: int | None = Field(default=None, ge=0, lt=SHARDS)  # for the reply, so that it reaches the replica that asked


class Revocations(Message):
    """Carries all that the server has ever revoked, one entry a line. Signed.

    A device keeps it, and sends it back to a server that has forgotten an entry.
    """

    kind: ClassVar[str] = "revocations"


# From a device.


class Report(Bounded):
    """What a device observes."""

    agent_version: str
    capabilities: tuple[str, ...]
    position: Position | None = None
    platform: Platform | None = None
    models: dict[Name, ModelStatus] = Field(default_factory=dict, max_length=MAX_MODELS)
    jobs: dict[Name, JobStatus] = Field(default_factory=dict, max_length=MAX_JOBS)
    operations: dict[Name, OperationStatus] = Field(default_factory=dict, max_length=MAX_OPERATIONS + 1)
    findings: tuple[Finding, ...] = ()
    needs_reboot: bool = False
    cache: CacheStatus | None = None
    zone: str | None = Field(default=None, max_length=64)  # its time zone
    local_url: str | None = None
    trusted_keys: tuple[Name, ...] = Field(default=(), max_length=8)  # the start of each
    trust: str | None = None  # the start of the digest of the last `Trust` that it applied
    revocations: str | None = Field(default=None, max_length=SHORT)  # the signed list's short digest; empty for none


class Status(Message):
    kind: ClassVar[str] = "status"
    session: Name  # new for each connection
    run: Name | None = None  # new for each start of the agent
    serial: Counter
    report: Report


class Held(Message):
    """Carries the device's signed document as its attachment."""

    kind: ClassVar[str] = "held"


class Offline(Message):
    """The connection's last will, which the broker sends when the device is gone."""

    kind: ClassVar[str] = "offline"
    session: Name


class Record(Value):
    """One telemetry sample, result or event."""

    sequence: Counter
    kind: Name
    at: Seconds  # the device's clock, which may be wrong
    body: dict[str, Any]


class Records(Message):
    """The oldest unacknowledged records of one stream, in order."""

    kind: ClassVar[str] = "records"
    stream: Name
    sent_at: Seconds  # by the same clock as the records, so the server can take out its error
    records: tuple[Record, ...] = Field(min_length=1, max_length=MAX_RECORDS)


class Captures(Records):
    """Records that hold pictures. They have a topic of their own, since outside readers may follow that of records."""

    kind: ClassVar[str] = "captures"


class Ask(Message):
    """Asks for a patch of a file, and names a similar file that the device holds."""

    kind: ClassVar[str] = "ask"
    sha256: Sha256
    source: Sha256 | None = None


class Fetch(Message):
    kind: ClassVar[str] = "fetch"
    sha256: Sha256
    offset: Counter
    length: int = Field(gt=0, le=MAX_CHUNK_BYTES)


class Reply(Message):
    kind: ClassVar[str] = "reply"
    id: Name
    body: dict[str, Any] = Field(default_factory=dict)
    cause: str | None = None
    remedy: str = ""
