"""Prometheus metrics of the server and of every device. An offline device has no gauges but its presence."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from sqlmodel import Session, col, func, select

from jetfleet_protocol.messages import Report
from jetfleet_protocol.program import installed_version
from jetfleet_protocol.status import SERVING
from jetfleet_protocol.telemetry import Telemetry
from jetfleet_server.health.storage import fresh_until
from jetfleet_server.health.views import firing_alerts, fleet_totals, list_webhooks
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.store.changes import Detail, Ids, among
from jetfleet_server.store.database import Database
from jetfleet_server.store.summaries import Entry
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import ENROLLED, Device
from jetfleet_server.store.tables.rollouts import LEADS, Rollout

MIB = 1 << 20
SENSORS = {  # Prometheus takes base units
    "cpu_percent": ("cpu_ratio", 0.01),
    "gpu_percent": ("gpu_ratio", 0.01),
    "gpu_mhz": ("gpu_clock_hertz", 1e6),
    "memory_total_mb": ("memory_total_bytes", MIB),
    "memory_available_mb": ("memory_available_bytes", MIB),
    "swap_total_mb": ("swap_total_bytes", MIB),
    "swap_used_mb": ("swap_used_bytes", MIB),
    "disk_total_mb": ("disk_total_bytes", MIB),
    "disk_free_mb": ("disk_free_bytes", MIB),
    "power_w": ("power_watts", 1),
    "fan_percent": ("fan_ratio", 0.01),
    "throttled": ("throttled", 1),
    "uptime_s": ("uptime_seconds", 1),
}

Reading = tuple[str, float | None, Mapping[str, str]]


class _Readings(Collector):
    def __init__(self, readings: Iterable[Reading]) -> None:
        self._readings = readings

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, value, labels in (reading for reading in self._readings if reading[1] is not None):
            if name not in families:
                stem, kind = name.removesuffix("_total"), "counter" if name.endswith("_total") else "gauge"
                families[name] = Metric(f"jetfleet_{stem}", stem.replace("_", " ").capitalize(), kind)
            families[name].add_sample(f"jetfleet_{name}", dict(labels), value or 0)
        return families.values()


class _Lines(NamedTuple):
    """One device's lines of text, each under the header of its metric."""

    always: dict[bytes, bytes]
    of_sample: dict[bytes, bytes]
    fresh_until: float


def exposition(database: Database, gateway: Gateway) -> bytes:
    """A device's lines are kept as text, and are written again only when it has changed."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    with fleet_totals(database) as fleet:
        names = label_names({key[1] for key in fleet.totals if key[0] == "label"})
    with database.read() as session:
        registry.register(_Readings(list(_of_fleet(session, gateway))))

    def load(session: Session, ids: Ids) -> Iterator[Entry]:
        interval_s = session.get_one(Fleet, 1).telemetry_interval_s
        for row in session.exec(select(Device).where(ENROLLED, among(Device.id, ids)).execution_options(yield_per=200)):
            report, until = row.report(), fresh_until(row, interval_s)
            sample = _of_sample(row, report) if until else ()
            yield Entry(row.id, value=_Lines(_text(row, _of_device(row, report, names)), _text(row, sample), until))

    by_header, now = defaultdict(list), time.time()
    with database.summary(("metrics", *names.items()), load, Detail.TRAFFIC) as summary:
        for lines in (entry.value for entry in summary.entries.values()):
            for header, text in (*lines.always.items(), *(lines.of_sample.items() if now < lines.fresh_until else ())):
                by_header[header].append(text)
    return b"".join([generate_latest(registry), *(header + b"".join(texts) for header, texts in by_header.items())])


def _text(device: Device, readings: Iterable[Reading]) -> dict[bytes, bytes]:
    own = ((name, value, {"device": device.id, **labels}) for name, value, labels in readings)
    parts = re.split(rb"(?m)^(# HELP .*\n# TYPE .*\n)", generate_latest(_Readings(own)))
    return {_shared(header): text for header, text in zip(parts[1::2], parts[2::2], strict=True)}


@cache
def _shared(header: bytes) -> bytes:
    """Keep one copy of a header for the whole fleet."""
    return header


def _of_fleet(session: Session, gateway: Gateway) -> Iterator[Reading]:
    yield "server_info", 1, {"version": installed_version()}
    yield "broker_connected", gateway.connected.is_set(), {}
    yield from (("messages_received_total", count, {"kind": kind}) for kind, count in dict(gateway.received).items())
    yield "messages_shed_total", gateway.shed, {}
    for state, count in session.exec(select(Rollout.state, func.count()).where(LEADS).group_by(col(Rollout.state))):
        yield "rollouts", count, {"state": state}
    yield from (("webhook_waiting_notices", hook.waiting, {"webhook": hook.name}) for hook in list_webhooks(session))
    for alert in firing_alerts(session):
        labels = alert.model_dump(include={"device", "kind", "subject", "severity"})
        yield "alert_firing", 1, labels | {"silenced": str(alert.silenced).lower()}


def label_names(keys: set[str]) -> dict[str, str]:
    """Prometheus takes no dots or dashes. They become underscores, and are spelt out where two keys would meet."""
    names = {key: re.sub("[.-]", "_", key) for key in sorted(keys)}
    uses = Counter(names.values())
    for key, name in names.items():
        if uses[name] > 1 and name != key:
            spelt = key.replace(".", "_dot_").replace("-", "_dash_")
            while spelt in names.values():
                spelt += "_"
            names[key] = spelt
    return {key: f"label_{name}" for key, name in names.items()}


def _of_device(device: Device, report: Report | None, names: Mapping[str, str]) -> Iterator[Reading]:
    info = dict(device.platform_facts)
    info |= {names[key]: value for key, value in device.labels.items() if key in names}
    yield "device_info", 1, info
    yield "device_online", device.online, {}
    yield "device_last_seen_timestamp_seconds", device.last_seen.timestamp() if device.last_seen else None, {}
    yield "device_sent_bytes_total", device.bytes_up, {}
    yield "device_received_bytes_total", device.bytes_down, {}
    yield "device_records_dropped_total", device.records_dropped, {}
    for name, status in report.models.items() if report and device.online else ():
        yield "model_serving", status.state == SERVING, {"model": name}
        yield "model_version", status.version if status.engine else None, {"model": name}


def _of_sample(device: Device, report: Report | None) -> Iterator[Reading]:
    sample = Telemetry.model_validate(device.telemetry)
    yield "device_telemetry_info", 1, {"source": sample.source or "", "power_mode": sample.power_mode or ""}
    for field, (name, factor) in SENSORS.items():
        yield f"device_{name}", (value := getattr(sample, field)) and round(value * factor, 6), {}
    yield from (("device_temperature_celsius", c, {"zone": zone}) for zone, c in (sample.temperatures_c or {}).items())
    for name, track in device.vitals().tracks.items():
        yield "model_requests_total", track.requests, {"model": name}
        yield "model_errors_total", track.errors, {"model": name}
    engines = {name: (status.engine or "")[:8] for name, status in report.models.items()} if report else {}
    # After a switch, the sample still holds the latency of the version before.
    for name, load in ((name, load) for name, load in sample.models.items() if load.engine == engines.get(name)):
        yield "model_latency_median_seconds", load.p50_ms and load.p50_ms / 1000, {"model": name}
        yield "model_latency_p99_seconds", load.p99_ms and load.p99_ms / 1000, {"model": name}
