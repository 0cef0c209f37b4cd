"""The agent's loop: observe, plan, act, report."""

import logging
import threading
import time
from collections.abc import Callable

from sqlalchemy.exc import OperationalError
from typing_extensions import assert_never

from jetfleet_agent.config import Config
from jetfleet_agent.host.system import local_time
from jetfleet_agent.operations.follower import Operations
from jetfleet_agent.reporter import Reporter
from jetfleet_agent.rules.eviction import protected
from jetfleet_agent.rules.operations import Situation
from jetfleet_agent.rules.planner import plan
from jetfleet_agent.rules.steps import (
    Activate,
    Build,
    Check,
    Deactivate,
    Download,
    Observed,
    RestartServing,
    Retime,
    Score,
    Shadow,
    Step,
    Wait,
)
from jetfleet_agent.rules.summary import summarise
from jetfleet_agent.runtime.serving import ServingProcess
from jetfleet_agent.runtime.watch import PlatformWatch
from jetfleet_agent.state.attempts import Attempts
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.documents import Documents
from jetfleet_agent.state.shadows import Shadows
from jetfleet_agent.state.slots import Slots
from jetfleet_agent.state.switch_lock import SwitchLock
from jetfleet_agent.work.executor import Executor
from jetfleet_agent.work.worker import RunningStep, Worker
from jetfleet_protocol.program import Rarely, notify_systemd
from jetfleet_protocol.status import ModelStatus

log = logging.getLogger(__name__)

IDLE_S = 1.0
RESTART_INTERVAL_S = 300
AWAITING_SERVING_S = 0.1


class Reconciler:
    def __init__(
        self,
        config: Config,
        documents: Documents,
        cache: Cache,
        slots: Slots,
        attempts: Attempts,
        watch: PlatformWatch,
        serving: ServingProcess,
        executor: Executor,
        reporter: Reporter,
        lock: SwitchLock,
        shadows: Shadows,
        operations: Operations,
    ) -> None:
        self._operations = operations
        self._config, self._documents, self._cache, self._slots = config, documents, cache, slots
        self._attempts, self._watch, self._serving = attempts, watch, serving
        self._executor, self._reporter, self._lock = executor, reporter, lock
        self._woken, self._rarely = threading.Event(), Rarely()
        self._shadows, self._workers = shadows, [Worker(executor.execute, self.wake) for _ in range(3)]
        self._downloads, self._builds, self._shadowing = self._workers
        self.before_turn: Callable[[], None] = lambda: None
        self._untidy = True
        self._restarted: dict[str, float] = {}

    def wake(self) -> None:
        self._woken.set()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._woken.clear()
            pause = IDLE_S
            try:
                self.before_turn()
                pause = self._turn()
            except (OSError, OperationalError) as error:
                if self._rarely(cause := str(getattr(error, "orig", error))):
                    log.error("The state folder fails: %s", cause)
            except Exception:
                log.exception("The agent's loop failed, and goes on")
            notify_systemd("WATCHDOG=1")
            self._woken.wait(pause)
        for worker in self._workers:
            worker.close()

    def _turn(self) -> float:
        """Observe, plan and act once. Return how long the next turn can wait."""
        self._untidy |= bool([worker for worker in self._workers if worker.collect()])
        if desired := self._documents.current:
            self._slots.set_thresholds(desired.thresholds)
        observed = self._observe()
        steps = plan(desired, observed)
        if observed.serving is None:
            self._serving.end_if_hung()
            self._serving.start(self._watch.adopted.runtime)
        self._downloads.follow([step for step in steps if isinstance(step, Download)])
        was_building = self._builds.running is not None
        self._builds.follow([step for step in steps if isinstance(step, Build | Check | Retime | Score)])
        self._shadowing.follow([step for step in steps if isinstance(step, Shadow)])
        if self._builds.running and not was_building and observed.serving:
            self._serving.observe(building=True)
        underway = [worker.running.underway() for worker in self._workers if worker.running]
        self._reporter.note_crashes(observed.serving)
        active = {slot.engine.build for slot in observed.slots.values()}
        cache = self._cache.status(active, int(self._config.cache_limit_mb * (1 << 20)))
        models = summarise(desired, observed, steps, underway)
        operations = self._operations.follow(desired, self._situation(models, observed), not self._downloads.running)
        self._reporter.report(desired, models, cache, operations)
        if any(self._act(step) for step in steps):
            self._untidy = True
            return 0
        if self._untidy and desired and not underway:
            self._untidy = False
            short_of_space = any(isinstance(s, Wait) and s.failure and s.failure.kind == "storage" for s in steps)
            limit_bytes = 0 if short_of_space else self._config.cache_limit_mb * (1 << 20)
            self._cache.trim(protected(desired, observed), limit_bytes)
        return AWAITING_SERVING_S if observed.serving is None and self._serving.starting else IDLE_S

    def _observe(self) -> Observed:
        # A hot board throttles, so its latencies are no measure of a version either.
        serving = self._serving.observe(building=self._builds.running is not None or self._watch.hot)
        if not self._serving.silent:
            self._watch.review(serving)
        # A restart that brought the same wrong platform back would do so again.
        futile = serving and time.monotonic() < self._restarted.get(serving.fingerprint, 0)
        files, engines = self._cache.contents()
        return Observed(
            platform=self._watch.adopted.platform,
            files=files,
            engines=engines,
            slots=self._slots.current,
            serving=serving,
            backoffs=self._attempts.backoffs(),
            blocker=self._watch.blocker(building=self._builds.running is not None),
            now=time.monotonic(),
            local_time=local_time(),
            may_restart_serving=self._watch.settled and not futile,
            switch_held=self._lock.held(),
            probation_s=self._config.probation_s,
            online=self._reporter.online,
            shadows=self._shadows.current,
        )

    def _situation(self, models: dict[str, ModelStatus], observed: Observed) -> Situation:
        in_flux = not self._watch.settled or self._watch.needs_reboot
        return Situation(
            models=models,
            local_time=observed.local_time,
            held=observed.switch_held,
            online=self._reporter.answered,
            blocker=observed.blocker if in_flux else None,
            usable=observed.platform.usable,
        )

    def _act(self, step: Step) -> bool:
        """Take the step if this thread does that kind, and return whether it did. The plan is then out of date."""
        match step:
            case Activate():
                self._executor.execute(RunningStep(step))
            case Deactivate():
                self._executor.deactivate(step.name)
            case RestartServing():
                log.info("Restarting the serving process for the new platform")
                self._restarted = {step.fingerprint: time.monotonic() + RESTART_INTERVAL_S}
                self._reporter.summarise_usage()
                self._serving.end(step.pid)
            case Download() | Build() | Check() | Retime() | Score() | Shadow() | Wait():
                return False  # the workers take all but the last
            case _:
                assert_never(step)
        return True
