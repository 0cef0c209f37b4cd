"""Telemetry as figures that can be summed, so that samples roll up into hours and hours into a chart's points."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jetfleet_protocol.telemetry import Telemetry

OF_DEVICE = (
    *("cpu_percent", "gpu_percent", "gpu_mhz", "memory_available_mb", "swap_used_mb", "disk_free_mb"),
    *("hottest_c", "power_w", "fan_percent", "throttled"),
)


class Spread(NamedTuple):
    low: float
    high: float
    total: float
    samples: int  # for an error rate, the requests


Figures = dict[str, Spread]


def figures_of(sample: Telemetry) -> Figures:
    """Turn a sample into figures. Those of a model are called NAME/per_second, NAME/error_percent and NAME/p50_ms."""
    values = {name: getattr(sample, name) for name in OF_DEVICE}
    for name, load in sample.models.items():
        values[f"{name}/per_second"], values[f"{name}/p50_ms"] = load.per_second, load.p50_ms
    figures = {name: Spread(float(v), float(v), float(v), 1) for name, v in values.items() if v is not None}
    for name, load in ((name, load) for name, load in sample.models.items() if load.requests):
        rate = 100 * load.errors / load.requests
        figures[f"{name}/error_percent"] = Spread(rate, rate, 100 * load.errors, load.requests)
    return figures


def merged(parts: Iterable[Mapping[str, Spread]]) -> Figures:
    whole: Figures = {}
    for name, new in (pair for part in parts for pair in part.items()):
        if old := whole.get(name):
            new = Spread(
                min(old.low, new.low), max(old.high, new.high), old.total + new.total, old.samples + new.samples
            )
        whole[name] = new
    return whole
