"""Decide whether two versions must be timed again before the slowdown gate compares them.

Each was timed at its own check, perhaps one on an idle device and the other beside a busy application.
"""

from jetfleet_agent.rules import switching
from jetfleet_agent.rules.engines import Baseline, Engine, Slot
from jetfleet_agent.rules.steps import Observed, Retime
from jetfleet_protocol.messages import Assignment


def next_for_timing(assignment: Assignment, engine: Engine, observed: Observed) -> Retime | None:
    """Time both once in a rollout, and only if the times of their checks would breach its gate."""
    manifest, gates = assignment.manifest, assignment.gates
    slot, check = observed.slots.get(manifest.name), engine.check_for(manifest)
    before = switching.baseline(slot, observed)
    if assignment.rollback or not (gates and slot and check and before and before.fingerprint == engine.fingerprint):
        return None
    work = _work(assignment, engine, slot)
    if work in check.active_ms or not gates.is_too_slow(before.past.best_ms, check.best_ms):
        return None
    return Retime(manifest, work, engine, slot, gates)


def baseline(assignment: Assignment, engine: Engine, observed: Observed) -> Baseline | None:
    """Return the active version's figures, with the time that it took beside this engine if it was timed again."""
    slot, check = observed.slots.get(assignment.manifest.name), engine.check_for(assignment.manifest)
    if not (slot and check and (before := switching.baseline(slot, observed))):
        return None
    best_ms = check.active_ms.get(_work(assignment, engine, slot), before.past.best_ms)
    return before.model_copy(update={"past": before.past.model_copy(update={"best_ms": best_ms})})


def _work(assignment: Assignment, engine: Engine, active: Slot) -> str:
    return f"time-{engine.build}-{active.engine.build}-{assignment.rollout}"
