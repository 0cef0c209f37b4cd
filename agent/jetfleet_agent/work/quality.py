"""Score an engine, or shadow the active version with it, while that goes on serving."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial

from jetfleet_agent.answers.captures import Captures
from jetfleet_agent.answers.records import labels_of
from jetfleet_agent.answers.request_samples import RequestSamples
from jetfleet_agent.config import Config
from jetfleet_agent.host.system import available_memory_mb
from jetfleet_agent.rules.engines import Engine, score_key
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.rules.steps import Score, Shadow
from jetfleet_agent.runtime.engine_process import EngineProcess, engine_process
from jetfleet_agent.runtime.launcher import Launcher, Runtime
from jetfleet_agent.state.cache import Cache, plan_digest
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.shadows import Shadows
from jetfleet_agent.state.slots import Slots, interface_of
from jetfleet_agent.work.worker import RunningStep
from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.quality import CRASHED, INCONCLUSIVE, Scoring, ShadowReport, concluded

log = logging.getLogger(__name__)

LEAST_DEADLINE_S, DEADLINE_FACTOR = 5, 50  # for one answer, against the time that it took in its check
PAUSE_PER_INFERENCE = 3  # beside an application, scoring takes at most a quarter of the GPU's time
LONGEST_SILENCE_S = 60
KEPT_SCORES = 8
NICENESS = 10
NO_ROOM = "Two engines do not fit in its memory."
NOT_THE_MODELS_FAULT = ("broken_platform", "platform_changed", "damaged")


class QualityTrials:
    """The modules that do the arithmetic are imported late, since they load Pillow."""

    def __init__(
        self,
        layout: Layout,
        config: Config,
        launcher: Launcher,
        cache: Cache,
        slots: Slots,
        captures: Captures,
        applications_active: Callable[[], bool],
    ) -> None:
        self._slots = slots
        self.shadows = Shadows(layout.shadows)
        self._layout, self._config, self._launcher, self._cache = layout, config, launcher, cache
        self._captures, self._applications_active = captures, applications_active

    def score(self, step: Score, running: RunningStep, runtime: Runtime) -> None:
        _lower_priority()
        for manifest, engine in step.engines:
            try:
                figures = self._figures(manifest, engine, step.scoring, running, runtime)
            except JetfleetError as error:
                log.warning("The engine of %s cannot be scored: %s", manifest.reference, error.cause)
                figures = {}
            # Read again, since two versions can share an engine.
            for own in (own for own in self._cache.contents()[1] if own.build == engine.build):
                scores = [*list(own.accuracy.items())[1 - KEPT_SCORES :], (score_key(manifest, step.scoring), figures)]
                self._cache.save_engine(own.model_copy(update={"accuracy": dict(scores)}))

    def shadow(self, step: Shadow, running: RunningStep, runtime: Runtime) -> ShadowReport:
        """Return the report with its verdict. A shadow that fails gets no second try."""
        _lower_priority()
        try:
            if self._config.swap == "unload-first":
                raise Failed("out_of_memory", 'Its agent.toml has swap = "unload-first".')
            report = self._until_verdict(step, running, runtime)
        except Failed as failed:
            if failed.kind in NOT_THE_MODELS_FAULT:
                raise
            no_room = failed.kind == "out_of_memory"
            verdict, problem = (INCONCLUSIVE, NO_ROOM) if no_room else (CRASHED, "Its shadow was given up.")
            ending = {"verdict": verdict, "problem": f"{problem} {failed}"[:2000]}
            report = self.shadows.current.get(step.work, ShadowReport()).model_copy(update=ending)
        self.shadows.save(step.work, report)
        return report

    def _figures(
        self, manifest: Manifest, engine: Engine, scoring: Scoring, running: RunningStep, runtime: Runtime
    ) -> dict[str, float]:
        from jetfleet_protocol.scoring.accuracy import Scorer

        if manifest.task.kind == RAW or not manifest.task.preprocessing:
            raise JetfleetError("It has no task that takes pictures.")
        path = self._cache.verified_path(scoring.part)
        scorer = Scorer(manifest, labels_of(manifest, self._cache), scoring.classes, set(scoring.kinds))
        with self._process(manifest, engine, running, runtime) as process:
            for number, _ in enumerate(scorer.run(path, process.infer), 1):
                running.progress(f"{manifest.reference} on the test set", number / scoring.pictures)
                running.cancelled.wait(PAUSE_PER_INFERENCE * process.latency_ms / 1e3 * self._applications_active())
        return scorer.figures()

    def _until_verdict(self, step: Shadow, running: RunningStep, runtime: Runtime) -> ShadowReport:
        from jetfleet_agent.work.shadow import Version, shadow_reports

        saved = self.shadows.current.get(step.work, ShadowReport())
        active, shadow = (Version(each, labels_of(each, self._cache)) for each in (step.active, step.manifest))
        keep = partial(self._captures.keep_disagreement, step.active)
        with (
            self._process(step.manifest, step.engine, running, runtime) as process,
            closing(RequestSamples(self._layout.root)) as samples,
        ):
            reports = shadow_reports(saved, samples, active, shadow, process, keep, self._slots.in_force)
            while not (report := concluded(next(reports), step.shadowing)).verdict:
                running.progress("beside the active version", report.seconds / step.shadowing.seconds)
                if report.seconds - saved.seconds >= min(LONGEST_SILENCE_S, max(1, report.seconds / 5)):
                    self.shadows.save(step.work, saved := report)  # ever more rarely, since each is a message too
        return report

    def _process(
        self, manifest: Manifest, engine: Engine, running: RunningStep, runtime: Runtime
    ) -> AbstractContextManager[EngineProcess]:
        def guard() -> None:
            running.stop_if_cancelled()
            if (available := available_memory_mb(self._config.host_root)) < self._config.min_free_memory_mb:
                raise Failed("out_of_memory", f"Stopped to protect the application: only {available} MiB were left.")

        check, folder = engine.check_for(manifest), self._layout.plans / engine.plan
        if not folder.exists() or plan_digest(folder)[0] != engine.plan:
            self._cache.remove([engine.build])
            raise Failed("damaged", "The plan is missing or damaged.")
        usual_s = DEADLINE_FACTOR * (check.latency_ms if check else 0) / 1e3
        deadline_s = min(self._config.request_deadline_s, max(LEAST_DEADLINE_S, usual_s))
        self._cache.drop_from_page_cache()
        return engine_process(self._launcher, runtime, folder, interface_of(manifest), deadline_s, guard)


def _lower_priority() -> None:
    """Each step has a new thread, and Linux gives each thread a priority of its own."""
    thread = threading.get_native_id()
    os.setpriority(os.PRIO_PROCESS, thread, max(NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))
