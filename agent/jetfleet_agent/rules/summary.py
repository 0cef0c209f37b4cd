"""Summarise each model's status from what is seen serving and the steps that remain."""

from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import assert_never

from jetfleet_agent.rules.engines import Slot, latest_accuracy, retry_routes
from jetfleet_agent.rules.failures import failure
from jetfleet_agent.rules.planner import assignments
from jetfleet_agent.rules.quality import shadow_report
from jetfleet_agent.rules.steps import (
    Activate,
    Build,
    Check,
    Download,
    Observed,
    Retime,
    Score,
    Shadow,
    Step,
    Wait,
    Work,
)
from jetfleet_agent.rules.switching import HELD, health
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.status import FAILED, ModelStatus, Update


@dataclass(frozen=True)
class Underway:
    step: Work
    detail: str | None = None
    progress: float | None = None
    elapsed_s: int = 0


def summarise(
    desired: Desired | None, observed: Observed, steps: Sequence[Step], underway: Sequence[Underway]
) -> dict[str, ModelStatus]:
    models = {}
    for name, assignment in assignments(desired, observed).items():
        wanted, slot = assignment.manifest, observed.slots.get(name)
        update = _update(wanted, steps, underway)
        if slot is None:
            state = update.state if update else "queued"
            models[name] = ModelStatus(version=wanted.version, digest=wanted.digest, state=state, update=update)
        else:
            models[name] = _of_slot(slot, observed, update, _update(slot.manifest, steps, underway))
        if shadow := shadow_report(assignment, observed):
            models[name] = models[name].model_copy(update={"shadow": shadow})
    for name, slot in observed.slots.items():
        if name not in models:  # it is no longer assigned, but serves until it has been removed
            waiting = Update(version=slot.manifest.version, state="staged", detail=HELD)
            models[name] = _of_slot(slot, observed, waiting if observed.switch_held else None, None)
    for each in desired.unreadable if desired else ():
        cause = f"This agent cannot honour {each.name}:{each.version}: {each.problem}."
        update = Update(version=each.version, state=FAILED, failure=failure("agent_too_old", cause, 1))
        status = models.get(each.name) or ModelStatus(version=each.version, digest=each.digest, state=FAILED)
        models[each.name] = status.model_copy(update={"update": update})
    return models


def _of_slot(slot: Slot, observed: Observed, update: Update | None, restore: Update | None) -> ModelStatus:
    """Describe an active version. `update` leads to the assigned version, and `restore` back to this one."""
    loaded = observed.serving.models.get(slot.manifest.name) if observed.serving else None
    if loaded and loaded.build == slot.engine.build and loaded.state != "rebuilding":
        state = loaded.state
    elif restore and restore.state in (FAILED, "blocked"):
        state = restore.state
    else:
        state = "rebuilding"
    restoring = restore and restore.state in ("downloading", "building", "checking", "activating")
    check = slot.engine.check_for(slot.manifest)
    retried = any(route.key == slot.engine.key for route in retry_routes(slot.manifest, observed.platform))
    retry_note = f"Built in fp32, because {slot.manifest.recipe.precision} failed on this device."
    return ModelStatus(
        version=slot.manifest.version,
        digest=slot.manifest.digest,
        state=state,
        precision=slot.engine.precision,
        verdict=check.verdict if check else None,
        engine=slot.engine.plan,
        built_at=slot.engine.built_at,
        fingerprint=slot.engine.fingerprint,
        rebuild=slot.engine.rebuild,
        latency_ms=check.latency_ms if check else None,
        error=max(check.errors.values()) if check else None,
        errors=check.errors if check else {},
        retried_in_fp32=retried,
        health=health(slot, observed),
        accuracy=latest_accuracy(slot.manifest, slot.engine),
        notes=tuple(note[:2000] for note in slot.engine.notes)
        + (retry_note,) * retried
        + ("It is build-only here.",) * bool(loaded and loaded.build_only),
        update=restore if restoring and update and update.state == "queued" else update,
    )


def _update(manifest: Manifest, steps: Sequence[Step], underway: Sequence[Underway]) -> Update | None:
    version = manifest.version
    singly = [each for step in steps for each in (step.activations if isinstance(step, Activate) else [step])]
    for step in singly:
        if isinstance(step, Wait) and step.manifest == manifest:
            return Update(version=version, state=step.state, detail=step.detail, failure=step.failure)
        if isinstance(step, Work) and step.manifest == manifest:
            for running in underway:
                if running.step.work == step.work:
                    return Update(
                        version=version,
                        state=_state_during(running.step),
                        detail=running.detail,
                        progress=running.progress,
                        elapsed_s=running.elapsed_s,
                    )
            return Update(version=version, state="activating" if isinstance(step, Activate) else "queued")
    return None


def _state_during(step: Work) -> str:
    match step:
        case Download():
            return "downloading"
        case Build():
            return "building"
        case Check() | Retime():
            return "checking"
        case Score():
            return "scoring"
        case Shadow():
            return "shadowing"
        case Activate():
            return "activating"
        case _:
            assert_never(step)
