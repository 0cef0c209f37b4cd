"""Decide what is wrong with one device at this moment."""

from collections.abc import Iterator, Mapping, Set
from datetime import datetime
from typing import NamedTuple

from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import FAILED, SERVING, Update
from jetfleet_protocol.telemetry import Telemetry
from jetfleet_protocol.wording import rounded
from jetfleet_server.health.rules.kinds import ERROR, KINDS, AlertKind, Limit
from jetfleet_server.results.rules.drift import BLACK, FROZEN
from jetfleet_server.schemas.vitals import Vitals

HOUR_S = 3600
LEAST_ERRORS = 3
CAMERA_NEWS_S, DRIFT_NEWS_S = 600, 86400  # how long a finding stands once its model gets no more frames
# A firing alert clears only this far on the good side of its threshold.
COOLER_C, ROOMIER, RARER, FASTER = 5, 1.25, 0.5, 0.6


SAMPLE_FIELDS = {kind.evidence for kind in KINDS.values()} - {"server", "report"}
OWN_FAULTS = ("unwritable", "disk_full")
LESSER_FAULTS = ("database_damaged", "database_newer")  # warnings that alert too
# Each is longer than the time after which the fault shows itself again.
FAULT_LASTS_S: dict[AlertKind, float] = {"cloned": 4500, "flooding": 900}


class Key(NamedTuple):
    kind: AlertKind
    subject: str = ""  # a model, a job or a finding


class Wanted(NamedTuple):
    version: int
    digest: str


class Observed(NamedTuple):
    online: bool
    report: Report | None = None
    sample: Telemetry | None = None  # None when it is too old to speak for now
    vitals: Vitals = Vitals()
    assigned: Mapping[str, Wanted] = {}  # what it is free to switch to
    undone: Mapping[str, Update] = {}  # recent failures that a rollback has taken out of its report
    dropped_at: float | None = None
    last_seen: datetime | None = None
    ahead: bool = False
    faults: Mapping[str, tuple[str, float]] = {}  # that the server saw, and when it last did


class Verdict(NamedTuple):
    found: dict[Key, str]
    unknown: set[str]  # kinds with no current evidence, whose alerts neither fire nor clear


def examine(device: Observed, limits: Mapping[str, Limit], firing: Set[Key], now: float) -> Verdict:
    found, evidence = dict(_over_time(device, limits, now)), {"server"}
    if device.online and device.report:
        found |= dict(_of_report(device.report, device))
        evidence.add("report")
    if device.online and device.sample:
        found |= dict(_of_sensors(device.sample, limits, firing)) | dict(_of_load(device.vitals, limits, firing))
        found |= dict(_of_scenes(device.vitals))
        evidence |= {field for field in SAMPLE_FIELDS if getattr(device.sample, field) is not None}
    unknown = {name for name, kind in KINDS.items() if kind.evidence not in evidence}
    on = {kind for kind, limit in limits.items() if not limit.off}
    return Verdict({key: text for key, text in found.items() if key.kind in on}, unknown & on)


def _over_time(device: Observed, limits: Mapping[str, Limit], now: float) -> Iterator[tuple[Key, str]]:
    if not device.online:
        seen = device.last_seen
        yield Key("offline"), f"Last seen on {seen:%Y-%m-%d at %H:%M} UTC." if seen else "It has never connected."
    if device.ahead:
        yield Key("ahead"), "It holds a later document than this server remembers, and is left as it is."
    for kind, lasts_s in FAULT_LASTS_S.items():
        if kind in device.faults and now - device.faults[kind][1] < lasts_s:
            yield Key(kind), device.faults[kind][0]
    boots = sum(now - start < HOUR_S for _, start in device.vitals.boots)
    if boots >= limits["reboot_loop"].threshold:
        yield Key("reboot_loop"), f"It has booted {boots} times within an hour."
    if device.dropped_at is not None and now - device.dropped_at < HOUR_S:
        yield Key("results_dropped"), "Records are lost: its outbox was full or damaged, or the server was restored."


def _of_report(report: Report, device: Observed) -> Iterator[tuple[Key, str]]:
    errors = [finding for finding in report.findings if finding.severity == ERROR]
    if report.platform and not report.platform.usable:
        causes = (finding.cause for finding in errors if finding.code not in OWN_FAULTS)
        yield Key("runtime_broken"), next(causes, f"{report.platform.software} does not work.")
    faults = [f for f in report.findings if f.code in LESSER_FAULTS or (f in errors and f.code in OWN_FAULTS)]
    yield from ((Key("device_fault", f.code), f"{f.cause} {f.remedy}") for f in faults)
    updates = {name: s.update for name, s in report.models.items() if s.update and s.update.state == FAILED}
    failed = {**device.undone, **updates}
    for name, update in failed.items():
        yield (
            Key("update_failed", name),
            f"{name}:{update.version}: {update.failure.cause if update.failure else FAILED}",
        )
    down = {name: status for name, status in report.models.items() if status.engine and status.state != SERVING}
    for name, status in down.items():
        yield Key("not_serving", name), f"{name}:{status.version} does not answer: {status.state}."
    for name, wanted in device.assigned.items():
        serves = report.models[name] if name in report.models and report.models[name].engine else None
        if (
            not device.ahead
            and name not in updates
            and name not in down
            and not (serves and serves.digest == wanted.digest)
        ):
            what = f"version {serves.version}" if serves else "no version"
            yield Key("wrong_version", name), f"It is assigned {name}:{wanted.version}, and serves {what}."
    for name, job in report.jobs.items():
        if job.missing_source:
            yield Key("source_missing", name), f"The job {name} needs the source {job.missing_source}."
        elif job.state == "failing":
            yield Key("job_failing", name), f"{name}: {job.problem}"


def _of_sensors(sample: Telemetry, limits: Mapping[str, Limit], firing: Set[Key]) -> Iterator[tuple[Key, str]]:
    hot = Key("hot")
    if sample.hottest_c is not None and sample.hottest_c >= limits["hot"].threshold - COOLER_C * (hot in firing):
        yield hot, f"It is at {sample.hottest_c:.0f} °C; the limit is {limits['hot'].threshold:g}."
    if sample.throttled:
        yield Key("throttled"), "Its clocks are held down to cool it."
    for key, what, free in (
        (Key("disk_low"), "disk", sample.disk_free_mb),
        (Key("memory_low"), "memory", sample.memory_available_mb),
    ):
        if free is not None and free < limits[key.kind].threshold * (ROOMIER if key in firing else 1):
            yield key, f"{free} MiB of {what} are free; the limit is {limits[key.kind].threshold:g}."


def _of_scenes(vitals: Vitals) -> Iterator[tuple[Key, str]]:
    for name, scene in vitals.scenes.items():
        if scene.camera == BLACK and vitals.at - scene.at < CAMERA_NEWS_S:
            yield Key("camera_black", name), f"The frames that {name} gets are black, which they usually are not now."
        if scene.camera == FROZEN and vitals.at - scene.at < CAMERA_NEWS_S:
            yield Key("camera_frozen", name), f"{name} gets the same frame again and again."
        if scene.drift and not scene.camera and vitals.at - scene.at < DRIFT_NEWS_S:
            yield Key("drift", name), f"{name}: {scene.drift}"


def _of_load(vitals: Vitals, limits: Mapping[str, Limit], firing: Set[Key]) -> Iterator[tuple[Key, str]]:
    for name, track in vitals.tracks.items():
        requests, errors = sum(count for count, _ in track.recent), sum(count for _, count in track.recent)
        key = Key("error_rate", name)
        share, least = (RARER, 1) if key in firing else (1, LEAST_ERRORS)
        if errors >= least and 100 * errors >= share * limits[key.kind].threshold * requests:
            yield key, f"{errors} of the last {requests} requests to {name} failed."
        key = Key("latency_drift", name)
        excess = (limits[key.kind].threshold - 1) * (FASTER if key in firing else 1)
        if track.latest_ms and track.latest_ms >= (1 + excess) * track.usual_ms:
            yield key, f"{name} takes {rounded(track.latest_ms)} ms, and usually {rounded(track.usual_ms)}."
