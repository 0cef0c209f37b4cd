"""A device's history as SVG paths."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from jetfleet_protocol.wording import rounded
from jetfleet_server.schemas.health import History, Point

WIDTH, HEIGHT = 600, 100
GAP_STEPS = 2.5
OF_DEVICE = {
    "gpu_percent": ("GPU", "%"),
    "cpu_percent": ("CPU", "%"),
    "hottest_c": ("Hottest zone", "°C"),
    "power_w": ("Power", "W"),
    "memory_available_mb": ("Memory free", "MiB"),
    "disk_free_mb": ("Disk free", "MiB"),
    "gpu_mhz": ("GPU clock", "MHz"),
    "fan_percent": ("Fan", "%"),
    "swap_used_mb": ("Swap used", "MiB"),
    "throttled": ("Throttled", ""),
}
OF_MODEL = {"per_second": ("requests", "a second"), "p50_ms": ("latency", "ms"), "error_percent": ("errors", "%")}
DULL_AT_ZERO = ("swap_used_mb", "throttled", "error_percent")


class Chart(NamedTuple):
    title: str
    mean: str  # over all that is drawn, so that it is true of the chart whenever its last point was
    top: str
    span: str
    line: str  # of the means
    band: str  # from the lowest to the highest


def charts(history: History) -> list[Chart]:
    """Make the charts, those of the models first."""
    models = sorted({name.partition("/")[0] for name in history.series if "/" in name})
    titles = {
        f"{model}/{key}": (f"{model} {title}", unit) for model in models for key, (title, unit) in OF_MODEL.items()
    }
    return [
        _chart(title, unit, points, history)
        for name, (title, unit) in (titles | OF_DEVICE).items()
        if (points := history.series.get(name)) and (any(p.high for p in points) or not name.endswith(DULL_AT_ZERO))
    ]


def _chart(title: str, unit: str, points: Sequence[Point], history: History) -> Chart:
    low, high = min(point.low for point in points), max(point.high for point in points)
    top = max(100, high) if unit == "%" else _round_up(1.1 * high)

    def place(time: datetime, value: float) -> str:
        x = WIDTH * (time - history.start) / (history.end - history.start)
        return f"{x:.1f} {HEIGHT * (1 - max(0, value) / top):.1f}"

    line = band = ""
    for run in _unbroken(points, history):
        line += "M" + "L".join(place(point.time, point.mean) for point in run) + "h0"  # so a lone point is a dot
        outline = [place(point.time, point.high) for point in run] + [place(p.time, p.low) for p in reversed(run)]
        band += "M" + "L".join(outline) + "Z"
    average = sum(point.mean * point.weight for point in points) / sum(point.weight for point in points)
    mean = f"{rounded(average)} {unit}" if unit else f"{rounded(100 * average)} % of the time"
    span = " to ".join(dict.fromkeys(map(rounded, (low, high))))
    return Chart(title, mean, rounded(top) if top < 1e4 else f"{top / 1000:g}k", span, line, band)


def _unbroken(points: Sequence[Point], history: History) -> Iterator[list[Point]]:
    """Split the points at gaps, so that no line is drawn across a time with no sample."""
    run: list[Point] = []
    # The interval may have been another when these were taken.
    gaps = [(later.time - earlier.time).total_seconds() for earlier, later in itertools.pairwise(points)]
    usual_s = max(history.step_s, statistics.median_low(gaps or [0]) if len(gaps) > 3 else 0)
    for point in points:
        if run:
            step_s = max(usual_s, 3600 * (run[-1].time < history.hourly_before))
            if point.time - run[-1].time > timedelta(seconds=GAP_STEPS * step_s):
                yield run
                run = []
        run.append(point)
    yield run


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    magnitude = 10.0 ** math.floor(math.log10(max(value, 1e-6)))
    return next(step * magnitude for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10, 20) if step * magnitude >= value)
