"""Each model's share of a telemetry sample."""

from collections.abc import Mapping, Sequence
from typing import Any

from jetfleet_protocol.status import ModelStatus
from jetfleet_protocol.telemetry import Load


def loads(models: Mapping[str, ModelStatus], usages: Sequence[Mapping[str, Any]], seconds: float) -> dict[str, Load]:
    """Only of the version that serves now: the errors of one that was rolled back are not held against it."""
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
