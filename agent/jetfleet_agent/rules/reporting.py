"""Decide what the device reports about each model's health and load, and when."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jetfleet_protocol.messages import TRIAL, Desired
from jetfleet_protocol.status import Health, ModelStatus
from jetfleet_protocol.telemetry import Load

LONGEST_SILENCE_S = 60


class ReportedHealth(NamedTuple):
    occasion: object
    health: Health | None
    first_at: float
    at: float


def paced(
    models: Mapping[str, ModelStatus], desired: Desired | None, reported: Mapping[str, ReportedHealth], now: float
) -> dict[str, ReportedHealth]:
    """Update the reported health on each new document, engine or crash, and during a soak at ever longer intervals."""
    on_trial = {a.manifest.name for a in desired.models if a.phase == TRIAL} if desired else set()
    result = {}
    for name, status in models.items():
        occasion = (desired and desired.position, status.digest, status.engine, status.health and status.health.crashes)
        last = reported.get(name)
        if last is None or last.occasion != occasion:
            last = ReportedHealth(occasion, status.health, now, now)
        elif name in on_trial and now - last.at >= min(LONGEST_SILENCE_S, max(0.9, (now - last.first_at) / 5)):
            last = last._replace(health=status.health, at=now)
        result[name] = last
    return result


def loads(models: Mapping[str, ModelStatus], usages: Sequence[Mapping[str, Any]], seconds: float) -> dict[str, Load]:
    """Sum each model's load, for the version that serves now. Errors of a version that was rolled back are left out."""
    result = {}
    for name, status in models.items():
        if status.engine:
            own = [usage for usage in usages if (usage["model"], usage["version"]) == (name, status.version)]
            requests, busiest = sum(u["requests"] for u in own), max(own, key=lambda u: u["requests"], default={})
            result[name] = Load(
                engine=status.engine[:8],
                requests=requests,
                errors=sum(usage["errors"] for usage in own),
                per_second=round(requests / max(seconds, 0.1), 3),
                p50_ms=busiest.get("p50_ms"),
                p99_ms=busiest.get("p99_ms"),
            )
    return result
