"""One sample of a device's health. What cannot be read is absent, never 0."""

from typing import Annotated

from pydantic import Field, StringConstraints

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name

TELEMETRY = "telemetry"  # the kind of its records
MAX_ZONES = 32
MAX_MODELS = 256
MAX_WORD_CHARS = 64

Amount = Annotated[float, Field(ge=0, lt=1e15)]
Count = Annotated[int, Field(ge=0, lt=1 << 50)]
Word = Annotated[str, StringConstraints(max_length=MAX_WORD_CHARS)]
Degrees = Annotated[float, Field(gt=-200, lt=1000)]


class Load(Value):
    """What one model was asked since the sample before."""

    engine: Word  # the start of its digest
    requests: Count = 0
    errors: Count = 0
    per_second: Amount = 0
    p50_ms: Amount | None = None
    p99_ms: Amount | None = None


class Telemetry(Value):
    source: Word | None = None  # of the GPU and board figures: jetson-stats, sysfs, nvml, or psutil for none
    source_problem: Annotated[str, StringConstraints(max_length=200)] | None = None
    cpu_percent: Amount | None = None
    gpu_percent: Amount | None = None
    gpu_mhz: Amount | None = None
    memory_total_mb: Count | None = None
    memory_available_mb: Count | None = None
    swap_total_mb: Count | None = None
    swap_used_mb: Count | None = None
    disk_total_mb: Count | None = None
    disk_free_mb: Count | None = None
    temperatures_c: dict[Word, Degrees] | None = Field(default=None, max_length=MAX_ZONES)
    power_w: Amount | None = None
    fan_percent: Amount | None = None
    power_mode: Word | None = None
    throttled: bool | None = None
    uptime_s: Count | None = None
    boot: Word | None = None
    building: bool | None = None  # a build shared the GPU, so latencies are not the usual ones
    models: dict[Name, Load] = Field(default_factory=dict, max_length=MAX_MODELS)

    @property
    def hottest_c(self) -> float | None:
        return max((self.temperatures_c or {}).values(), default=None)
