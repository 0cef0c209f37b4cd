"""Policies, health and results in the words that the terminal and the dashboard share."""

import json
import statistics
from collections.abc import Mapping
from typing import Any

from jetfleet_protocol.manifest import format_shape
from jetfleet_protocol.status import FAILED, SMOKE_ONLY, ModelStatus
from jetfleet_protocol.telemetry import Telemetry
from jetfleet_server.rules.outcomes import SUCCEEDED
from jetfleet_server.rules.rollout.policy import Policy
from jetfleet_server.rules.wording import counted, lasting
from jetfleet_server.schemas import RolloutView

MAX_RESULT_CHARS = 400


def caveat(verdict: str) -> str:
    return "Its check is smoke_only: without real samples it can miss wrong answers." * (verdict == SMOKE_ONLY)


def policy_terms(policy: Policy, verdict: str) -> dict[str, object]:
    gates = [
        f"{policy.max_failures} may fail",
        policy.canary_soak_s > policy.soak and f"canary soak {lasting(policy.canary_soak_s)}",
        policy.soak and f"soak {lasting(policy.soak)}",
        policy.min_requests and f"at least {policy.min_requests} requests",
        f"errors up by at most {policy.gates.max_error_rate * 100:g}%",
        f"at most {policy.gates.max_slowdown:g}x slower",
        policy.approve and "approval between waves",
    ]
    return {
        "Check": caveat(verdict) or verdict,
        "Gates": ", ".join(gate for gate in gates if isinstance(gate, str)),
        "Switches": ", ".join(
            filter(None, ["once activated" * policy.stage, policy.window and f"{policy.window}, device time"])
        ),
    }


def gate_readings(rollout: RolloutView) -> dict[str, str]:
    """What the gates have seen so far."""
    failed = rollout.counts.get(FAILED, 0)
    readings = {"Failed": f"{failed} of {counted(failed + rollout.counts.get(SUCCEEDED, 0), 'device')} decided"}
    statuses = (target.status for target in rollout.devices)
    healths = [status.health for status in statuses if status and status.health and status.version == rollout.version]
    if requests := sum(health.requests for health in healths):
        readings["Errors"] = f"{sum(health.errors for health in healths):,} in {requests:,} requests"
    if ratios := [times[1] / times[0] for health in healths if (times := health.latencies) and times[0] > 0]:
        readings["Latency"] = (
            f"{statistics.median(ratios):.2f}x the version before at the median, {max(ratios):.2f}x at worst"
        )
    if healths:
        readings["Crashes"] = str(sum(health.crashes for health in healths))
    return readings


def in_service(status: ModelStatus | None) -> str:
    health, figures = status.health if status else None, []
    if health and health.requests:
        figures.append(f"{health.errors} of {health.requests} failed")
    if health and (times := health.latencies):
        figures.append(f"{times[0]:.3g} to {times[1]:.3g} ms")
    return ", ".join(figures)


def vital_signs(telemetry: Mapping[str, Any]) -> dict[str, str]:
    sample = Telemetry.model_validate(telemetry)
    signs = {
        "CPU": (sample.cpu_percent, "{:.0f}%"),
        "GPU": (sample.gpu_percent, "{:.0f}%"),
        "hottest": (sample.hottest_c, "{:.0f} °C"),
        "throttled": (sample.throttled or None, "now"),
        "memory free": (sample.memory_available_mb, "{:,} MiB"),
        "disk free": (sample.disk_free_mb, "{:,} MiB"),
        "power": (sample.power_w, "{:.1f} W"),
        "power mode": (sample.power_mode, "{}"),
        "up for": (sample.uptime_s and lasting(sample.uptime_s), "{}"),
        "read from": (sample.source, "{}"),
        "not from": (sample.source_problem, "{}"),
    }
    return {name: form.format(value) for name, (value, form) in signs.items() if value is not None}


def result_model(body: Mapping[str, Any]) -> str:
    return ":".join(str(body[key]) for key in ("model", "version") if key in body)[:MAX_RESULT_CHARS]


def result_text(body: Mapping[str, Any]) -> str:
    """A device may have sent anything."""
    try:
        text = _result_text(body)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        text = json.dumps(body)
    origin = " ".join(str(body[key]) for key in ("job", "frame") if key in body)
    return (f"{origin}: {text}" if origin else text)[:MAX_RESULT_CHARS]


def _result_text(body: Mapping[str, Any]) -> str:
    if body.get("type") == "summary":
        latency = f", median {body['p50_ms']} ms, p99 {body.get('p99_ms')} ms" if "p50_ms" in body else ""
        classes = ", ".join(f"{count} {label}" for label, count in list(body.get("classes", {}).items())[:3])
        text = f"{counted(body['requests'], 'request')}, {counted(body['errors'], 'error')}{latency}"
        text += f"; in {body.get('decoded')} of them: {classes}" if classes else ""
    elif body.get("type") == "job":
        text = f"{body.get('frames')} frames, {body.get('skipped')} skipped, {body.get('errors')} errors"
        text += "".join(f", {body[key]} {key}" for key in ("backlog", "ignored") if body.get(key))
    elif body.get("type") == "error":
        text = str(body["error"])
    elif body.get("predictions") is not None:
        text = ", ".join(f"{p['label']} {p['score']:.2f}" for p in body["predictions"][:3]) or "nothing found"
    else:
        text = ", ".join(
            f"{name} {t.get('values') or format_shape(t['shape'])}" for name, t in body.get("outputs", {}).items()
        )
    return text
