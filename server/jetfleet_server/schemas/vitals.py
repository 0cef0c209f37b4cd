"""What must be remembered from a device's samples to judge the next one."""

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name
from jetfleet_protocol.telemetry import Amount, Count, Load, Telemetry

KEPT_BOOTS = 30
ERROR_SAMPLES = 3
LEARNING_SAMPLES = 3
LEAST_REQUESTS = 20
USUAL_FOLLOWS_IN_S = 7 * 86400  # so that a lasting change of workload ends its alert


class Track(Value):
    """The recent load and usual latency of one model's present engine."""

    engine: str
    recent: tuple[tuple[int, int], ...] = ()  # requests and errors
    requests: int = 0
    errors: int = 0
    usual_ms: float = 0
    measured: int = 0
    latest_ms: float | None = None  # None until the usual is known, and while there are too few requests

    def after(self, load: Load, building: bool, elapsed_s: float) -> "Track":
        usual, measured, latest = self.usual_ms, self.measured, self.latest_ms if building else None
        if load.p50_ms and load.requests >= LEAST_REQUESTS and not building:
            learning = measured < LEARNING_SAMPLES
            weight = 1 / (measured + 1) if learning else min(0.1, elapsed_s / USUAL_FOLLOWS_IN_S)
            usual, measured = usual + weight * (load.p50_ms - usual), measured + 1
            latest = None if learning else load.p50_ms
        return Track(
            engine=self.engine,
            recent=(*self.recent, (load.requests, load.errors))[-ERROR_SAMPLES:],
            requests=self.requests + load.requests,
            errors=self.errors + load.errors,
            usual_ms=usual,
            measured=measured,
            latest_ms=latest,
        )


class Summary(Value):
    """What a device's summary says about the answers that it decoded, which are about one a second."""

    model: Name
    version: Count
    thresholds: str = Field(default="", max_length=16)
    decoded: Count
    classes: dict[str, Count] = Field(default_factory=dict, max_length=100)
    found: Count = 0
    mean_score: Amount | None = None
    pictures: Count = 0  # those of the answers that were for a frame, and how many of them were black or frozen
    black: Count = 0
    frozen: Count = 0


class SceneHour(Value):
    """The sum of one model's summaries over an hour."""

    start: int
    version: int
    thresholds: str = ""  # names the device's own, if it had any
    frames: int = 0
    found: int = 0
    scores: float = 0
    classes: dict[str, int] = Field(default_factory=dict)
    pictures: int = 0
    faults: dict[str, int] = Field(default_factory=dict)
    verdicts: dict[str, str] = Field(default_factory=dict)  # for each measure that was judged, what was unusual

    def decoded_like(self, other: "SceneHour | Summary") -> bool:
        return (self.version, self.thresholds) == (other.version, other.thresholds)


class Scene(Value):
    """What one model sees on a device now."""

    at: float
    hour: SceneHour
    excused: tuple[str, ...] = ()  # the camera's faults that are usual in this hour
    camera: str = ""  # black or frozen
    drift: str = ""


class Vitals(Value):
    at: float = 0
    boots: tuple[tuple[str, float], ...] = ()  # id and start
    tracks: dict[str, Track] = Field(default_factory=dict)
    scenes: dict[str, Scene] = Field(default_factory=dict)

    def after(self, sample: Telemetry, at: float) -> "Vitals":
        boots = self.boots
        if sample.boot and sample.uptime_s is not None and sample.boot not in dict(boots):
            boots = (*boots, (sample.boot, at - sample.uptime_s))[-KEPT_BOOTS:]
        tracks = {}
        for name, load in sample.models.items():
            track = self.tracks.get(name)
            track = track if track and track.engine == load.engine else Track(engine=load.engine)
            tracks[name] = track.after(load, bool(sample.building), max(0.0, at - self.at))
        scenes = {name: scene for name, scene in self.scenes.items() if name in tracks}
        return Vitals(at=at, boots=boots, tracks=tracks, scenes=scenes)
