"""Decide when a checked engine may start to serve, and when one that serves must give way to the last good version."""

from datetime import datetime
from zoneinfo import ZoneInfoNotFoundError

from jetfleet_agent.rules.diagnosis import EARLIEST_POSSIBLE_TIME
from jetfleet_agent.rules.engines import Baseline, Slot
from jetfleet_agent.rules.failures import failure
from jetfleet_agent.rules.steps import Activate, Loaded, Observed
from jetfleet_protocol.gates import Gates, too_many_errors, too_slow
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.messages import SERVE, TRIAL, Assignment
from jetfleet_protocol.operations import Operation
from jetfleet_protocol.status import REVERTED, Failure, Health, Past
from jetfleet_protocol.window import Window

CRASHES_BEFORE_REVERTING = 3
FAILURES_BEFORE_REVERTING = 10
HELD = "The application holds the switch lock."


def reason_to_wait(assignment: Assignment, observed: Observed) -> str | None:
    name = assignment.manifest.name
    slot = observed.slots.get(name)
    is_new = slot is None or slot.manifest != assignment.manifest
    if is_new and (reason := not_yet(assignment, observed.local_time)):
        return reason
    # A model that is down cannot be what the application is protecting.
    return HELD if observed.switch_held and observed.serving and observed.serving.holds(name) else None


def not_yet(change: Assignment | Operation, clock: datetime) -> str | None:
    """Say why the rollout or its window does not allow a change now."""
    if change.phase not in (TRIAL, SERVE):
        return "Waiting for the rollout."
    if not change.window:
        return None
    if clock.timestamp() < EARLIEST_POSSIBLE_TIME:
        return "Waiting for the clock to be set, which the maintenance window needs."
    window = Window.from_text(change.window)._replace(zone=change.zone)
    try:
        return None if window.is_open_at(clock) else f"Waiting for the maintenance window, {window}."
    except ZoneInfoNotFoundError:
        return f"The device does not know the time zone {change.zone}. Upgrade its agent."


def reason_to_revert(slot: Slot, assignment: Assignment, observed: Observed) -> Failure | None:
    """Return why the version must be given up. This applies only during probation, while it is new."""
    loaded = _loaded(slot, observed)
    if not (
        loaded
        and (slot.last_good or slot.partners)
        and abs(observed.local_time.timestamp() - slot.since) < observed.probation_s
    ):
        return None
    if loaded.hung:  # each hang stops every model on the device for a whole deadline
        return failure(REVERTED, "It hung in an inference, and the serving process had to be killed.", 1)
    if loaded.crashes >= CRASHES_BEFORE_REVERTING:
        return failure(REVERTED, f"It crashed the serving process {loaded.crashes} times.", 1)
    if loaded.errors_in_a_row >= FAILURES_BEFORE_REVERTING:
        return failure(REVERTED, f"It failed {loaded.errors_in_a_row} requests in a row.", 1)
    assigned = assignment.manifest == slot.manifest
    gates, now = assignment.gates if assigned else slot.gates, health(slot, observed)
    if not (gates and now) or (assigned and assignment.phase == TRIAL and observed.online):  # the server judges a soak
        return None
    # The last good version would refuse those requests too.
    if not slot.last_good or _inputs(slot.manifest) == _inputs(slot.last_good):
        own = {"errors": now.errors - loaded.bad_inputs, "requests": now.requests - loaded.bad_inputs}
        now = now.model_copy(update=own)
    breach = _breach(gates, now)
    return breach and breach.model_copy(update={"kind": REVERTED})


def _breach(gates: Gates, now: Health) -> Failure | None:
    """Apply the gates to real requests only. The server has judged the timing of the samples at the switch."""
    on_requests = now.latency_ms is not None and now.before and now.before.latency_ms is not None
    return too_many_errors(gates, now, final=False) or (too_slow(gates, now) if on_requests else None)


def _inputs(manifest: Manifest) -> object:
    return manifest.inputs, manifest.recipe.profiles


def slot_after(step: Activate, old: Slot | None, now: float, partners: tuple[str, ...] = ()) -> Slot:
    """Return a model's slot once this engine is active. A new engine for the same version keeps its history."""
    if old and old.manifest.digest == step.manifest.digest:
        return old.model_copy(update={"manifest": step.manifest, "engine": step.engine})
    return Slot(
        manifest=step.manifest,
        engine=step.engine,
        last_good=old.manifest if old and not step.going_back else None,
        since=now,
        baseline=None if step.going_back else step.baseline,
        reversion=step.reversion,
        gates=step.gates,
        partners=() if step.going_back else partners,
    )


def health(slot: Slot, observed: Observed) -> Health | None:
    loaded, check = _loaded(slot, observed), slot.engine.check_for(slot.manifest)
    if not (loaded and check):
        return None
    comparable = slot.baseline and slot.baseline.fingerprint == slot.engine.fingerprint
    return Health(
        requests=loaded.answers + loaded.errors,
        errors=loaded.errors,
        crashes=loaded.crashes,
        latency_ms=loaded.latency_ms,
        before_ms=loaded.before_ms,
        after_ms=loaded.after_ms,
        best_ms=check.best_ms,
        before=slot.baseline.past if slot.baseline and comparable else None,
    )


def baseline(slot: Slot | None, observed: Observed) -> Baseline | None:
    """Measure the version that is about to be replaced, so that the gates can compare the next with it."""
    if not (slot and (now := health(slot, observed))):
        return None
    past = Past(latency_ms=now.latency_ms, best_ms=now.best_ms, error_rate=now.errors / max(1, now.requests))
    return Baseline(fingerprint=slot.engine.fingerprint, past=past)


def _loaded(slot: Slot, observed: Observed) -> Loaded | None:
    loaded = observed.serving.models.get(slot.manifest.name) if observed.serving else None
    return loaded if loaded and loaded.build == slot.engine.build else None
