"""What a device observes about itself. States are plain text, so that an older server can show a newer one."""

from datetime import datetime, timezone
from typing import Annotated, Final

from pydantic import AwareDatetime, Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.failures import FailureKind
from jetfleet_protocol.manifest import Release
from jetfleet_protocol.quality import Figures, ShadowReport
from jetfleet_protocol.telemetry import Amount, Count
from jetfleet_protocol.wording import rounded

SERVING = "serving"
FAILED: Final = "failed"
REVERTED: Final = "reverted"
VERIFIED = "verified"
SMOKE_ONLY = "smoke_only"


Moment = Annotated[
    AwareDatetime, Field(ge=datetime(1900, 1, 1, tzinfo=timezone.utc), lt=datetime(9000, 1, 1, tzinfo=timezone.utc))
]


class Bounded(Value):
    """A value from a device. The server computes with it, so every figure and text is bounded."""

    model_config = Value.model_config | {"str_max_length": 4000}


class Platform(Bounded):
    """What decides whether an engine can run. Devices with equal fingerprints build alike."""

    fingerprint: str
    usable: bool
    backend: str  # tensorrt or onnxruntime
    version: str | None = None
    gpu: str | None = None
    compute_capability: str | None = None
    sm_count: Count | None = None
    module: str | None = None
    l4t: str | None = None
    jetpack: str | None = None
    machine: str | None = None
    python: str | None = None
    cuda_through: str | None = None  # pycuda, or driver while pycuda is missing
    plugins: tuple[str, ...] = ()

    @property
    def tensorrt(self) -> Release | None:
        parts = (self.version or "").split(".")[:2]
        if self.backend != "tensorrt" or len(parts) < 2 or not all(part.isdecimal() for part in parts):
            return None
        return int(parts[0]), int(parts[1])

    @property
    def software(self) -> str:
        name = {"tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime"}.get(self.backend, self.backend)
        return f"{name} {self.version or '(missing)'}"

    @property
    def hardware(self) -> str:
        return self.module or self.gpu or f"{self.machine} CPU"

    def __str__(self) -> str:
        jetpack = f", JetPack {self.jetpack}" if self.jetpack else f", L4T {self.l4t}" if self.l4t else ""
        return f"{self.hardware}{jetpack}, {self.software}"


class Finding(Bounded):
    """Something wrong with a device itself."""

    code: str
    severity: str  # error or warning
    cause: str
    remedy: str


class CachedEngine(Bounded):
    model: str  # the version that it was first built for
    precision: str
    size: Count
    built_at: Moment
    fingerprint: str
    active: bool


class CacheStatus(Bounded):
    """Model files and engines together."""

    size: Count
    limit: Count
    files: Count
    engines: tuple[CachedEngine, ...] = ()  # the latest


class Failure(Bounded):
    kind: str
    cause: str
    remedy: str
    attempts: Count = 1

    @classmethod
    def of(cls, kind: FailureKind, cause: str, remedy: str, attempts: int = 1) -> "Failure":
        """Make a failure of a kind that the type checker holds to the closed set."""
        return cls(kind=kind, cause=cause, remedy=remedy, attempts=attempts)


class Update(Bounded):
    """Work towards a version, or a rebuild, that does not serve yet."""

    version: Count
    # queued, downloading, downloaded, building, checking, scoring, shadowing, staged, activating, blocked, retrying
    # or failed
    state: str
    detail: str | None = None
    progress: Amount | None = None
    elapsed_s: Count | None = None
    failure: Failure | None = None

    def __str__(self) -> str:
        if self.failure:
            return f"{self.state} ({self.failure.kind.replace('_', ' ')})"
        parts = [self.detail, None if self.progress is None else f"{self.progress:.0%}"]
        details = ", ".join(filter(None, [*parts, f"{self.elapsed_s} s" if self.elapsed_s else None]))
        return f"{self.state} ({details})" if details else self.state


class Past(Bounded):
    """How the version before was doing when it was replaced."""

    latency_ms: Amount | None = None
    best_ms: Amount
    error_rate: Amount


def time_around(before_ms: float | None, after_ms: float | None) -> str:
    """Describe the time around the engine, to follow its latency. It is empty where nothing called `predict`."""
    if before_ms is None or after_ms is None:
        return ""
    return f" (with {rounded(before_ms)} ms before the engine and {rounded(after_ms)} ms after it)"


class Health(Bounded):
    """How a version has done since it was switched to, or since the serving process last started."""

    requests: Count
    errors: Count
    crashes: Count
    latency_ms: Amount | None = None  # the median of recent requests, leaving out those during a build
    before_ms: Amount | None = None  # the medians of what `predict` takes before the engine, and after it
    after_ms: Amount | None = None
    best_ms: Amount  # the fastest run of its check, which other load disturbs least
    before: Past | None = None

    @property
    def around(self) -> str:
        return time_around(self.before_ms, self.after_ms)

    @property
    def latencies(self) -> tuple[float, float, str] | None:
        """The latency before and now, measured alike: on real requests if both versions have had enough."""
        if self.before and self.before.latency_ms is not None and self.latency_ms is not None:
            return self.before.latency_ms, self.latency_ms, "for the application's requests"
        return (self.before.best_ms, self.best_ms, "on its samples") if self.before else None


class ModelStatus(Bounded):
    """The status of the version that serves, or while none does, of the one that is on its way."""

    version: Count
    digest: str
    state: str  # serving, rebuilding, swapping, crashing, or the state of the update
    precision: str | None = None
    verdict: str | None = None
    engine: str | None = None
    built_at: Moment | None = None
    fingerprint: str | None = None  # of the platform that built the engine
    rebuild: Count = 0
    latency_ms: Amount | None = None
    error: Amount | None = None  # the largest that the check measured
    errors: dict[str, Amount] = Field(default_factory=dict)  # by comparator
    retried_in_fp32: bool = False
    notes: tuple[str, ...] = ()
    health: Health | None = None
    accuracy: Figures | None = None  # of this engine on a part of the test set, where the device has scored it
    shadow: ShadowReport | None = None  # of the version that is on its way
    update: Update | None = None

    @property
    def reverted(self) -> bool:
        return bool(self.update and self.update.failure and self.update.failure.kind == REVERTED)

    def __str__(self) -> str:
        if self.engine is None:
            return f"{self.version} {self.update or self.state}"
        text = f"{self.version} {self.state}, {self.precision}{' on retry' * self.retried_in_fp32}, {self.verdict}"
        if self.update is None:
            return text
        return f"{text}; {'new engine' if self.update.version == self.version else self.update.version} {self.update}"
