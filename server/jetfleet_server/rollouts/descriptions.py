"""Describe a rollout's policy and progress, for the terminal and the dashboard alike."""

import statistics
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any
from zoneinfo import ZoneInfo

from jetfleet_protocol.messages import DOWNLOAD, SHADOW
from jetfleet_protocol.quality import ShadowReport, figures_text, gated
from jetfleet_protocol.status import FAILED, SMOKE_ONLY, ModelStatus
from jetfleet_protocol.wording import counted, lasting, rounded
from jetfleet_server.models.descriptions import engine_accuracy_text
from jetfleet_server.rollouts.rules.gates import doubt
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import BACK, PAUSED, QUEUED, SOAKING, SUCCEEDED, Member, Run
from jetfleet_server.schemas.rollouts import PlannedWindow, PlanView, RolloutView, TargetView


def caveat(verdict: str) -> str:
    return "Its check is smoke_only: without real samples it can miss wrong answers." * (verdict == SMOKE_ONLY)


def policy_terms(rollout: RolloutView | PlanView) -> dict[str, object]:
    policy, verdict, quality = rollout.policy, rollout.verdict, rollout.quality
    if rollout.kind == "rebuild":
        return {"At once": policy.max_downloads}
    of_models = rollout.kind == "models"
    gates = [
        f"{policy.max_failures} may fail",
        rollout.canary_soak_s > policy.soak and f"canary soak {lasting(rollout.canary_soak_s)}",
        policy.soak and f"soak {lasting(policy.soak)}",
        policy.min_requests and f"at least {policy.min_requests} requests",
        of_models and f"errors up by at most {policy.gates.max_error_rate * 100:g}%",
        f"at most {policy.gates.max_slowdown:g}x slower",
        rollout.accuracy and f"accuracy down by at most {quality.max_accuracy_drop * 100:g}%",
        quality.shadow_s and f"{quality.min_agreement * 100:g}% agreement in a shadow of {lasting(quality.shadow_s)}",
        policy.approve and "approval between waves",
    ]
    return {
        "Check": (caveat(verdict) or "against real samples, on each device before it switches")
        if of_models
        else "every model that served before must serve again",
        "Accuracy": rollout.accuracy,
        "Gates": ", ".join(gate for gate in gates if gate and isinstance(gate, str)),
        "Switches" if of_models else "Runs": ", ".join(
            filter(
                None,
                [
                    "once activated" * policy.stage,
                    policy.window,
                    "in each device's time zone" * bool(policy.window and not policy.zone),
                ],
            )
        ),
    }


def gate_figures(status: ModelStatus | None, digest: str) -> dict[tuple[Any, ...], int]:
    """Return what one online device adds to the gates' readings, if it serves this version."""
    if not (status and status.digest == digest and (health := status.health)):
        return {}
    figures: dict[tuple[Any, ...], int] = {("devices",): 1, ("requests",): health.requests}
    figures |= {("errors",): health.errors, ("crashes",): health.crashes}
    if (times := health.latencies) and times[0] > 0:
        figures["slowdown", round(times[1] / times[0], 2)] = 1
    return figures


def quality_figures(status: ModelStatus | None, digest: str, shadow: ShadowReport | None) -> dict[tuple[Any, ...], int]:
    """Likewise for a device's shadow and its engine's score. They are whole numbers, so that sums stay exact."""
    figures: dict[tuple[Any, ...], int] = {}
    if shadow and shadow.compared:
        figures = {("shadows",): 1, ("frames",): shadow.frames, ("compared",): round(1000 * shadow.compared)}
        figures["agreed",] = round(1000 * shadow.agreed)
    own = gated(status.accuracy) if status and status.digest == digest and status.accuracy else {}
    return figures | {("accuracy", name, round(value, 3)): 1 for name, value in own.items()}


def gate_readings(counts: Mapping[str, int], figures: Counter[Any]) -> dict[str, str]:
    """Describe what the gates have seen so far, from the sum of `gate_figures`."""
    failed = counts.get(FAILED, 0)
    readings = {"Failed": f"{failed} of {counted(failed + counts.get(SUCCEEDED, 0), 'device')} decided"}
    if requests := figures["requests",]:
        readings["Errors"] = f"{figures['errors',]:,} in {requests:,} requests"
    if ratios := list(Counter({key[1]: n for key, n in figures.items() if key[0] == "slowdown"}).elements()):
        readings["Latency"] = (
            f"{statistics.median(ratios):.2f}x the version before at the median, {max(ratios):.2f}x at worst"
        )
    if figures["compared",]:
        frames = f"{figures['frames',]:,} frames from {counted(figures['shadows',], 'device')}"
        readings["Shadow"] = f"{figures['agreed',] / figures['compared',]:.1%} agreement on {frames}"
    if scores := sorted((key[1:] for key in figures if key[0] == "accuracy"), key=lambda score: -score[1]):
        readings["Engines' accuracy"] = f"{figures_text(dict(scores))} at worst"
    if figures["devices",]:
        readings["Crashes"] = str(figures["crashes",])
    return readings


def in_service(status: ModelStatus | None) -> str:
    health, figures = status.health if status else None, []
    if health and health.requests:
        figures.append(f"{health.errors} of {health.requests} failed")
    if health and (times := health.latencies):
        figures.append(f"{rounded(times[0])} to {rounded(times[1])} ms{health.around}")
    return ", ".join(figures)


def quality_text(target: TargetView, status: ModelStatus | None) -> str:
    """Describe a device's own score and its shadow. `status` is its status, if it serves the rollout's version."""
    return "; ".join(filter(None, [engine_accuracy_text(status), str(target.shadow or "")]))


def waiting_for(policy: Policy, run: Run, member: Member, status: ModelStatus | None, online: bool, now: float) -> str:
    if not member.open:
        return ""
    update = status.update if status else None
    doing = (update.detail if update.state in ("blocked", "staged") else update.state) if update else None
    if why := doubt(policy, member, now):
        return f"{why}: {doing}" if doing and online else why
    if not online:
        return "offline"
    if member.phase == BACK:
        return f"going back: {doing}" if doing else "going back"
    if member.state == SOAKING:
        soaked = now - (member.serving_since or now) >= policy.soak_in(member.wave)
        return "too few requests so far" if soaked and policy.min_requests else "soaking"
    if member.state == QUEUED or member.parked:
        if run.state == PAUSED:
            return "paused"
        if member.phase == SHADOW:
            return "the other shadows"
        if member.built and not run.activated:
            return "staged"
        if member.wave > run.wave and (member.built or not policy.builds_ahead):
            return f"wave {member.wave + 1}"
        return "its turn to build" if member.phase == DOWNLOAD else "its turn to download"
    return doing or "starting"


def window_texts(window: PlannedWindow) -> tuple[str, str]:
    """Describe the zone in which some devices read a window, and when it next opens there."""
    zone = f"{window.zone or 'unknown'}, by {window.zone_from}"
    if not (window.opens_at and window.zone):
        return zone, "unknown"
    wait_s = (window.opens_at - datetime.now(timezone.utc)).total_seconds()
    there, utc = (window.opens_at.astimezone(each) for each in (ZoneInfo(window.zone), timezone.utc))
    return (
        zone,
        f"{there:%a %d %b %H:%M} there, {utc:%H:%M} UTC, in {lasting(wait_s)}" if wait_s > 0 else "it is open now",
    )
