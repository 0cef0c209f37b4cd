"""Plan the next steps, most urgent first, from the desired and the observed state."""

from collections.abc import Iterable, Set
from dataclasses import replace

from jetfleet_agent.rules import quality, switching, timing, together
from jetfleet_agent.rules.engines import Engine, Reversion, Route, Slot, proof_key, retry_routes, routes
from jetfleet_agent.rules.failures import GONE_AFTER_REBOOT, MENDED_BY_FP32, NOT_PARSED
from jetfleet_agent.rules.steps import (
    Activate,
    Build,
    Check,
    Deactivate,
    Download,
    Need,
    Observed,
    RestartServing,
    Retime,
    Score,
    Step,
    Wait,
    Work,
)
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.messages import DOWNLOAD, Assignment, Desired
from jetfleet_protocol.status import FAILED, Failure


def plan(desired: Desired | None, observed: Observed) -> list[Step]:
    wanted = assignments(desired, observed)
    steps: list[Step] = [Deactivate(name) for name in observed.slots if name not in wanted and not observed.switch_held]
    if not observed.platform.usable:
        reason = f"{observed.platform.software} does not work on this device; `jetfleet device show` says why."
        return steps + [Wait(assignment.manifest, "blocked", reason) for assignment in wanted.values()]

    by_need: dict[Need, list[Step]] = {need: [] for need in Need}
    reasons = together.reasons_to_revert(wanted, observed)
    for name, assignment in wanted.items():
        slot = observed.slots.get(name)
        down = slot is not None and not ready_engine(slot.manifest, observed)
        need = Need.RESTORE if slot and down and slot.manifest == assignment.manifest else Need.UPDATE
        reverting = _revert(slot, assignment, reasons[name], observed) if slot and name in reasons else []
        if reverting:
            by_need[Need.RESTORE] += reverting
            continue
        update = _given_up(slot, assignment) or _towards_serving(assignment, need, observed)
        by_need[need] += update
        if slot and slot.manifest != assignment.manifest and not any(isinstance(step, Activate) for step in update):
            # What was serving comes back first: it is known to be good, and needs no network.
            restore = _towards_serving(Assignment(manifest=slot.manifest), Need.RESTORE, observed)
            by_need[Need.RESTORE] += [
                step for step in restore if down or not isinstance(step, Download | Build | Check)
            ]
        if slot and slot.last_good and slot.last_good != assignment.manifest:
            # Ready before it is needed, so that a rollback after an upgrade is as quick as ever.
            spare = _towards_engine(Assignment(manifest=slot.last_good), Need.SPARE, observed)
            by_need[Need.SPARE] += [step for step in spare if isinstance(step, Build | Check)]
    steps += [*_restart(wanted, observed), *(step for need in Need for step in by_need[need])]
    return together.grouped(steps, wanted, {each.name for each in desired.unreadable} if desired else set(), observed)


def assignments(desired: Desired | None, observed: Observed) -> dict[str, Assignment]:
    """Return what the device should run. With no document, or an unreadable assignment, a model stays as it is."""
    kept = observed.slots.keys() & {each.name for each in desired.unreadable} if desired else observed.slots.keys()
    wanted = {assignment.manifest.name: assignment for assignment in desired.models} if desired else {}
    return wanted | {name: Assignment(manifest=slot.manifest) for name, slot in observed.slots.items() if name in kept}


def ready_engine(manifest: Manifest, observed: Observed) -> Engine | None:
    """The best engine that has passed this version's check on this platform."""
    ways = (*routes(manifest, observed.platform), *retry_routes(manifest, observed.platform))
    passed = [e for route in ways for e in observed.engines if e.key == route.key and e.check_for(manifest)]
    return max(passed, key=lambda engine: engine.rebuild, default=None)


def _revert(slot: Slot, assignment: Assignment, failure: Failure, observed: Observed) -> list[Step]:
    if slot.last_good is None:  # it came with a partner, without which it does not come back
        return [Deactivate(slot.manifest.name)]
    if assignment.manifest == slot.last_good:
        return []
    rollout = assignment.rollout if assignment.manifest == slot.manifest else -1
    reversion = Reversion(digest=slot.manifest.digest, rollout=rollout, failure=failure)
    # The switch lock is ignored, because the version that it holds in place is failing.
    steps = _towards_serving(
        Assignment(manifest=slot.last_good, rollback=True), Need.RESTORE, replace(observed, switch_held=False)
    )
    return [replace(s, reversion=reversion) if isinstance(s, Activate) else s for s in steps if not isinstance(s, Wait)]


def _given_up(slot: Slot | None, assignment: Assignment) -> list[Step]:
    reversion = slot.reversion if slot else None
    if reversion and (reversion.digest, reversion.rollout) == (assignment.manifest.digest, assignment.rollout):
        return [Wait(assignment.manifest, FAILED, failure=reversion.failure)]
    return []


def _towards_serving(assignment: Assignment, need: Need, observed: Observed) -> list[Step]:
    manifest = assignment.manifest
    engine = ready_engine(manifest, observed)
    steps = _towards_engine(assignment, need, observed)
    if engine is None or _is_serving(manifest, engine, observed) or _missing([manifest.task.labels], observed):
        return steps
    if observed.serving is None:
        return [Wait(manifest, "blocked", "The serving process is not running."), *steps]
    if observed.serving.fingerprint != observed.platform.fingerprint:
        reason = "The serving process runs on the old platform until each of its models is rebuilt, or until a reboot."
        return [Wait(manifest, "blocked", reason), *steps]
    if trial := _before_switch(assignment, engine, observed):
        return [trial, *steps]
    if waiting := switching.reason_to_wait(assignment, observed):
        return [Wait(manifest, "staged", waiting), *steps]
    before = timing.baseline(assignment, engine, observed)
    work = _work(manifest, engine.key, engine.rebuild)
    activate = Activate(manifest, work, engine, before, assignment.rollback, gates=assignment.gates, need=need)
    return [_unless_backing_off(activate, observed), *steps]


def _before_switch(assignment: Assignment, engine: Engine, observed: Observed) -> Step | None:
    slot = observed.slots.get(assignment.manifest.name)
    if slot and slot.manifest == assignment.manifest:
        return None
    active = (slot.manifest, own) if slot and (own := ready_engine(slot.manifest, observed)) else None
    step = (
        timing.next_for_timing(assignment, engine, observed)
        or quality.next_for_accuracy(assignment, engine, active, observed)
        or quality.next_for_shadow(assignment, engine, observed)
    )
    if step is None or isinstance(step, Wait):
        return step
    if observed.blocker and isinstance(step, Retime | Score):
        return Wait(assignment.manifest, "blocked", observed.blocker)
    return _unless_backing_off(step, observed)


def _towards_engine(assignment: Assignment, need: Need, observed: Observed) -> list[Step]:
    steps = _along(routes(assignment.manifest, observed.platform), assignment, need, observed)
    failed = any(
        isinstance(s, Wait) and s.state == FAILED and s.failure and s.failure.kind in MENDED_BY_FP32 for s in steps
    )
    retries = retry_routes(assignment.manifest, observed.platform)
    return _along(retries, assignment, need, observed) if failed and retries else steps


def _along(ways: list[Route], assignment: Assignment, need: Need, observed: Observed) -> list[Step]:
    manifest, ways = assignment.manifest, _not_refused_by_parser(ways, assignment, observed)
    ready = ready_engine(manifest, observed)
    slot = observed.slots.get(manifest.name)
    earlier = [version for version in (slot.manifest, slot.last_good) if version] if slot else []
    steps = [
        _unless_backing_off(
            Download(manifest, file.sha256, file, source_for(file, manifest, earlier, observed.files), need=need),
            observed,
        )
        for file in _missing([*ways[0].graph.files, *manifest.companions], observed)
    ]
    # With nothing to serve, any graph at hand beats waiting for a network that may not come.
    held = [route for route in (ways[:1] if ready else ways) if not _missing(route.graph.files, observed)]
    if not held or _missing(manifest.companions, observed):
        return steps
    key = held[0].key
    current = [engine for engine in observed.engines if engine.key == key and engine.rebuild >= assignment.rebuild]
    if any(engine.check_for(manifest) for engine in current):
        return steps
    if assignment.phase == DOWNLOAD and need is Need.UPDATE:
        return steps or [Wait(manifest, "downloaded")]
    work = _work(manifest, key, assignment.rebuild)
    step = _unless_backing_off(
        Check(manifest, work, current[0], need=need)
        if current
        else Build(
            manifest, work, held[0], assignment.rebuild, fresh_timings=bool(ready and ready.key == key), need=need
        ),
        observed,
    )
    if observed.blocker and not isinstance(step, Wait):
        step = Wait(manifest, "blocked", observed.blocker)
    # A stand-in graph that fails is no failure of the version while the right graph is on its way.
    return steps if steps and isinstance(step, Wait) else [step, *steps]


def _not_refused_by_parser(ways: list[Route], assignment: Assignment, observed: Observed) -> list[Route]:
    """Go on to the version's other graph when the best one does not parse.

    If none does, the best one's failure stands.
    """

    def refused(route: Route) -> bool:
        backoff = observed.backoffs.get(_work(assignment.manifest, route.key, assignment.rebuild))
        return bool(backoff and backoff.failure.kind in NOT_PARSED)

    if not refused(ways[0]):
        return ways
    # The FP16 graph for TensorRT 11 has the same operators as the graph that it was made from.
    return [route for route in ways if not refused(route) and route.graph.since is None] or ways[:1]


def _restart(wanted: dict[str, Assignment], observed: Observed) -> list[Step]:
    """Restart a serving process that has the old TensorRT loaded, once every model in it has a rebuilt engine."""
    serving = observed.serving
    if serving is None or serving.fingerprint == observed.platform.fingerprint or not observed.may_restart_serving:
        return []
    if observed.switch_held and any(map(serving.holds, observed.slots)):
        return []
    for name, slot in observed.slots.items():
        candidates = [slot.manifest, wanted[name].manifest] if name in wanted and serving.holds(name) else []
        if candidates and not any(ready_engine(manifest, observed) for manifest in candidates):
            return []
    return [RestartServing(serving.pid, serving.fingerprint)]


def _is_serving(manifest: Manifest, engine: Engine, observed: Observed) -> bool:
    slot = observed.slots.get(manifest.name)
    loaded = observed.serving.holds(manifest.name) if observed.serving else None
    return bool(slot and loaded and slot.manifest == manifest and slot.engine.build == loaded.build == engine.build)


def _unless_backing_off(step: Work, observed: Observed) -> Step:
    backoff = observed.backoffs.get(step.work)
    if backoff is None:
        return step
    # With the model down there is nothing to lose, and memory may well have come free.
    given_up = backoff.lasting and not (step.need is Need.RESTORE and backoff.failure.kind in GONE_AFTER_REBOOT)
    if given_up or observed.now < backoff.retry_at:
        return Wait(step.manifest, FAILED if given_up else "retrying", failure=backoff.failure)
    return step


def _missing(files: Iterable[File | None], observed: Observed) -> list[File]:
    return [file for file in files if file and file.sha256 not in observed.files]


def _work(manifest: Manifest, key: str, rebuild: int) -> str:
    return f"{key}-{rebuild}-{proof_key(manifest)}"


def source_for(file: File, manifest: Manifest, earlier: Iterable[Manifest], held: Set[str]) -> File | None:
    """Choose a held file to patch from: its counterpart in an earlier version, or in another graph of this one."""
    graph = next((graph for graph in (manifest.original, *manifest.variants) if file in graph.files), None)
    if graph is None:
        return None
    others = [other for version in (*earlier, manifest) for other in (version.original, *version.variants)]
    for other in sorted(others, key=lambda other: other.purpose != graph.purpose):
        candidates = other.files[:1] if file == graph.files[0] else other.files
        best = max(candidates, key=lambda candidate: (candidate.name == file.name, candidate.size))
        if best.sha256 in held:
            return best
    return None
