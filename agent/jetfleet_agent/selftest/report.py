"""The report, as text to paste into a bug. It holds no id, serial, address or key."""

import textwrap

from jetfleet_agent.selftest.runner import Outcome
from jetfleet_protocol.status import Platform
from jetfleet_protocol.telemetry import Telemetry

ROW = "{:14} {:7} {:8} {:>8} {:>8} {:>10} {:>7}"
HEAD = ROW.format("model", "result", "built as", "build, s", "error", "median, ms", "p99, ms")
SENSORS = {"source", "source_problem", "power_mode", "hottest_c", "memory_total_mb", "memory_available_mb", "throttled"}


def heading(version: str, platform: Platform, sample: Telemetry) -> str:
    facts = platform.model_dump(exclude_defaults=True, exclude={"usable"})
    facts |= {name: value for name in sorted(SENSORS) if (value := getattr(sample, name)) is not None}
    return f"jetfleet {version} on {platform}\n" + "".join(f"  {name}: {value}\n" for name, value in facts.items())


def row(outcome: Outcome) -> str:
    if outcome.failure:
        return f"{outcome.name:14} FAILED\n" + textwrap.indent(f"{outcome.failure}\n{outcome.log}".strip(), "  ")
    figures = (f"{outcome.build_s:.1f}", f"{outcome.error:.1e}", f"{outcome.median_ms:.3f}", f"{outcome.p99_ms:.3f}")
    return ROW.format(outcome.name, "passed", outcome.precision, *figures) + "".join(f"\n  {n}" for n in outcome.notes)
