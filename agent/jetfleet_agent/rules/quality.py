"""Decide whether a checked engine must first be scored or shadowed, and whether it has then done well enough."""

from jetfleet_agent.rules.engines import Engine, score_key
from jetfleet_agent.rules.failures import failure
from jetfleet_agent.rules.steps import Download, Observed, Score, Shadow, Wait
from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.messages import Assignment
from jetfleet_protocol.quality import ALONE, CRASHED, DISAGREES, ShadowReport, worst_drop
from jetfleet_protocol.status import FAILED


def next_for_accuracy(
    assignment: Assignment, engine: Engine, active: tuple[Manifest, Engine] | None, observed: Observed
) -> Download | Score | Wait | None:
    """Both engines are scored here, so that INT8 is held against INT8 and on the same pictures."""
    manifest, scoring = assignment.manifest, assignment.scoring
    if scoring is None:
        return None
    pairs = [(manifest, engine), *([active] if active else [])]
    if unscored := [(version, own) for version, own in pairs if score_key(version, scoring) not in own.accuracy]:
        if scoring.part.sha256 not in observed.files:
            return Download(manifest, scoring.part.sha256, scoring.part)
        return Score(manifest, f"score-{score_key(manifest, scoring)}-{engine.build}", scoring, unscored)
    new, *olds = (own.accuracy[score_key(version, scoring)] for version, own in pairs)
    shift = scoring.shift if active and scoring.replaces == active[0].digest else {}
    drop, figure = worst_drop(olds[0] if olds else {}, new, shift)
    if scoring.max_drop >= 1 or (new and drop <= scoring.max_drop):
        return None
    cause = f"Its {engine.precision} engine cannot be scored on the test set. `jetfleet device logs` says why."
    if new and active:
        cause = (
            f"On a part of the test set, its {engine.precision} engine has a {figure} of {new.get(figure, 0):.1%}, "
            f"and that of {active[0].reference} has {olds[0][figure]:.1%}. For the whole set that is a drop of "
            f"{100 * drop:.1f} points, and the limit is {100 * scoring.max_drop:g}."
        )
    return Wait(manifest, FAILED, failure=failure("inaccurate", cause, 1))


def next_for_shadow(assignment: Assignment, engine: Engine, observed: Observed) -> Shadow | Wait | None:
    manifest, report = assignment.manifest, shadow_report(assignment, observed)
    if not (assignment.shadowing and report):
        return None
    if report.verdict is None:
        active = observed.slots[manifest.name].manifest
        return Shadow(manifest, _shadow_work(assignment, active), assignment.shadowing, engine, active)
    if report.verdict in (DISAGREES, CRASHED):
        found = failure("disagrees" if report.verdict == DISAGREES else "shadow_crashed", report.problem, 1)
        return Wait(manifest, FAILED, failure=found)
    return None


def shadow_report(assignment: Assignment, observed: Observed) -> ShadowReport | None:
    slot = observed.slots.get(assignment.manifest.name)
    if assignment.shadowing is None or (slot and slot.manifest == assignment.manifest):
        return None
    if slot is None:
        return ShadowReport(verdict=ALONE, problem="It serves no version to compare with.")
    return observed.shadows.get(_shadow_work(assignment, slot.manifest), ShadowReport())


def _shadow_work(assignment: Assignment, active: Manifest) -> str:
    return (
        "shadow-" + digest_of(assignment.manifest.digest, active.digest, assignment.rollout, assignment.shadowing)[:32]
    )
