"""The jobs in the desired state, kept on a scheduler of their own so that a slow one delays nothing else."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from apscheduler.events import EVENT_JOB_MAX_INSTANCES
from apscheduler.executors.pool import ThreadPoolExecutor

from jetfleet_agent.jobs.run import Run
from jetfleet_protocol.jobs import MAX_JOBS, Job, JobStatus, trigger_for
from jetfleet_protocol.scheduling import Scheduler


class Jobs:
    def __init__(self, new_run: Callable[[Job], Run]) -> None:
        self._new_run = new_run
        self._runs: dict[str, Run] = {}
        self._closing: dict[str, threading.Thread] = {}
        self._scheduler = Scheduler(executors={"default": ThreadPoolExecutor(MAX_JOBS)})
        self._scheduler.add_listener(self._on_overtaken, EVENT_JOB_MAX_INSTANCES)

    def follow(self, jobs: Sequence[Job]) -> None:
        wanted, runs = {job.name: job for job in jobs}, dict(self._runs)
        for name in [name for name, run in runs.items() if wanted.get(name) != run.job]:
            self._scheduler.remove_job(name)
            (run := runs.pop(name)).summarise()
            # On a thread, since its turn may be waiting on a camera.
            self._closing[name] = threading.Thread(target=run.close, args=(name not in wanted,), daemon=True)
            self._closing[name].start()
        for job in (job for job in jobs if job.name not in runs):
            run = runs[job.name] = self._new_run(job)
            run.predecessor = self._closing.pop(job.name, None)
            self._scheduler.plan(run.turn, trigger_for(job), job.name, at_once=bool(job.every_s))
        self._runs = runs
        if runs and not self._scheduler.running:
            self._scheduler.start()

    def statuses(self) -> dict[str, JobStatus]:
        return {name: run.status for name, run in self._runs.items()}

    def summarise(self) -> None:
        for run in self._runs.values():
            run.summarise()

    def close(self) -> None:
        if self._scheduler.running:
            self._scheduler.shutdown(wait=False)
        for run in self._runs.values():
            run.close()
        for closing in self._closing.values():  # a job that was just removed still needs the database
            closing.join()

    def _on_overtaken(self, event: Any) -> None:
        if run := self._runs.get(event.job_id):
            run.overtaken()
