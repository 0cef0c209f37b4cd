"""Decide which requests run now, start them, and notice when they end.

A request that is one CUDA graph on page-locked memory is started and polled from the main thread, because handing it
to another thread would take a good part of its time. Any other could block, and runs on a worker.
"""

import time
from functools import partial
from typing import Any, Callable, Dict, List, NamedTuple, Optional

from jetfleet_runtime import faults
from jetfleet_runtime.backend import Runner
from jetfleet_runtime.calls import Call
from jetfleet_runtime.crash_marker import MAX_RUNNING, CrashMarker
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.models import WARM_UP_RUNS
from jetfleet_runtime.pool import Pool
from jetfleet_runtime.probe import Probed
from jetfleet_runtime.workers import Workers

SPIN_S = 0.0015  # the GPU is polled without a pause for so long on each side of a request's expected end


class Running(NamedTuple):
    pool: Pool
    runner: Runner
    slot: int
    since: float


class Copying(NamedTuple):
    """A further runner that is being loaded and warmed."""

    build: str
    slot: int
    since: float


class Scheduler:
    """Requests start in order of arrival. While all of a model's runners are busy, other models' may start first."""

    def __init__(
        self,
        probed: Probed,
        marker: CrashMarker,
        ended: Callable[[Call, Optional[Fault]], None],
        outdated: Callable[[Call], None],
    ) -> None:
        self.workers = Workers(MAX_RUNNING, faults.RUN_FAILED)
        self.closed = False
        self.running: Dict[Call, Running] = {}
        self._probed, self._marker, self._ended, self._outdated = probed, marker, ended, outdated
        self._waiting: List[Call] = []
        self._polled: List[Call] = []
        self._copying: Optional[Copying] = None

    def submit(self, call: Call) -> None:
        self._waiting.append(call)
        self.start_waiting()

    def cancel(self, call: Call) -> bool:
        """Forget a request, unless it has started."""
        if call in self.running:
            return False
        self._waiting.remove(call)
        return True

    def start_waiting(self) -> None:
        waiting, self._waiting, outdated, held = self._waiting, [], [], self.closed or self._marker.sealed
        for call in waiting:
            pool = call.model.pool
            if not (pool and call.current):
                outdated.append(call)
                continue
            # One that must run apart holds up all behind it, or a steady load would never let it start.
            held = held or not self._marker.free_slots or bool(self._marker.apart and self._must_wait(call))
            runner = None if held else pool.take(call.runner)
            if runner:
                self._start(call, pool, runner)
                continue
            self._waiting.append(call)
            if not held and self._copying is None:
                self._grow(call, pool)
        for call in outdated:
            self._outdated(call)

    def poll(self) -> Optional[float]:
        """End the requests that the GPU has finished. Return how long the next poll can wait, if there must be one."""
        pause: Optional[float] = None
        for call in self._polled[:]:
            running, fault = self.running[call], None
            try:
                finished = call.bound[running.runner].finished()
            except Exception as error:
                finished, fault = True, faults.as_fault(error, faults.RUN_FAILED)
            age = time.perf_counter() - running.since
            if finished:
                call.latency_ms, own = 1e3 * age, 0.0
                self._polled.remove(call)
                self._end(call, None, fault)
            else:
                own = _pause_s(age, call.latency_ms / 1e3)
            pause = own if pause is None else min(pause, own)
        return pause

    def give_up_on_hung(self, deadline_s: float) -> bool:
        started = [(each.slot, each.since) for each in self.running.values()]
        started += [(self._copying.slot, self._copying.since)] if self._copying else []
        hung = [slot for slot, since in started if time.perf_counter() - since > deadline_s]
        if hung:
            self._marker.seal(hung)
        return bool(hung)

    def abandon_all(self) -> None:
        """Call this before a clean exit, which the next process must not take for a crash."""
        for running in self.running.values():
            self._marker.leave(running.slot)
        if self._copying:
            self._marker.leave(self._copying.slot)

    def _must_wait(self, call: Call) -> bool:
        builds = {other.model.build for other in (call, *self.running)}
        builds |= {self._copying.build} if self._copying else set()
        return len(builds) > 1 and not builds.isdisjoint(self._marker.apart)

    def _start(self, call: Call, pool: Pool, runner: Runner) -> None:
        call.runner = runner
        if runner not in call.bound:  # runners are loaded and freed for as long as a connection lasts
            call.bound = {each: bound for each, bound in call.bound.items() if each in pool.runners}
        self.running[call] = Running(pool, runner, self._marker.enter(call.model.mark), time.perf_counter())
        work: Callable[[], None]
        try:
            if call.start(runner):
                self._polled.append(call)
                return
            work = partial(call.run, runner, self._probed.working_backend())
        except Exception as error:
            work = partial(_raise, error)  # so that every failure ends the same way, outside this loop
        self.workers.submit(work, partial(self._end, call))

    def _end(self, call: Call, _: Any, fault: Optional[Fault]) -> None:
        running = self.running.pop(call)
        if fault and fault.kind == faults.GPU_FAULT:
            self._marker.seal()  # every stream of the context reports it, so it may be any running engine's
        self._marker.leave(running.slot)
        self._ended(call, fault)
        running.pool.give_back(running.runner)
        if self._waiting:
            self.start_waiting()

    def _grow(self, call: Call, pool: Pool) -> None:
        if call.model.build in self._marker.apart or not pool.reserve_another():
            return
        inputs, picture = {name: t._replace(data=bytearray(t.data)) for name, t in call.inputs.items()}, call.picture
        slot = self._marker.enter(call.model.mark)
        self._copying = Copying(call.model.build, slot, time.perf_counter())

        def warm(runner: Runner) -> None:
            for _ in range(WARM_UP_RUNS):
                runner.infer(inputs, picture)

        def done(fault: Optional[Fault]) -> None:
            if fault and fault.kind == faults.GPU_FAULT:
                self._marker.seal()
            self._copying = None
            self._marker.leave(slot)

        pool.grow(warm, done)


def _pause_s(age_s: float, expected_s: float) -> float:
    early_s = expected_s - age_s
    if abs(early_s) < SPIN_S:
        return 0
    return min(age_s / 32 + 1e-4, early_s - SPIN_S / 2) if early_s > 0 else min(age_s / 32, 0.01)


def _raise(error: Exception) -> None:
    raise error
