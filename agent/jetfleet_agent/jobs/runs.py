"""The jobs in the desired state, kept on a scheduler of their own so that a slow one delays nothing else."""

import logging
import random
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from apscheduler.events import EVENT_JOB_MAX_INSTANCES
from apscheduler.executors.pool import ThreadPoolExecutor

from jetfleet_agent.answers.desk import Desk, filtered
from jetfleet_agent.answers.inputs import prepare
from jetfleet_agent.jobs.sources import Ended, Folder, Frame, Source, open_source
from jetfleet_agent.state.outbox import Outbox
from jetfleet_client import InferenceError, Unavailable
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import MAX_JOBS, Job, JobStatus, trigger_for
from jetfleet_protocol.scheduling import Scheduler

log = logging.getLogger(__name__)

KEEP_OPEN_BELOW_S = 10


class Run:
    def __init__(self, job: Job, sources: Mapping[str, str], folder: Path, desk: Desk, outbox: Outbox) -> None:
        self.job, self.status = job, JobStatus(state="waiting")
        self.counts: Counter[str] = Counter()
        self._sources, self._memory, self._desk, self._outbox = sources, folder / f"{job.name}.json", desk, outbox
        self._source: Source | None = None
        self._busy, self._ended, self._frame_failed = threading.Lock(), False, False
        self.predecessor: threading.Thread | None = None

    def turn(self) -> None:
        with self._busy:
            if self._ended:
                return
            try:
                self._take_frames()
            except Ended:
                self._ended, self.status = True, JobStatus(state="finished")
            except (JetfleetError, InferenceError, OSError) as error:
                self._fail(error)
            except Exception as error:  # its text could hold the source's password
                self._fail(JetfleetError(f"The source failed with {type(error).__name__}.", "Check it in agent.toml."))
            if source := self._source:
                self.counts["skipped"], source.skipped = self.counts["skipped"] + source.skipped, 0

    def overtaken(self) -> None:
        """Its turn came while the last was still going. A folder keeps its files for the next."""
        self.counts["skipped"] += not isinstance(self._source, Folder)

    def close(self, forget: bool = False) -> None:
        self._ended = True
        with self._busy:
            if self._source:
                self._source.close()
        if forget:
            self._memory.unlink(missing_ok=True)

    def _take_frames(self) -> None:
        self._desk.require_active(self.job.model)
        if self.predecessor:  # it has yet to write down which files it did
            self.predecessor.join()
        source = self._source = self._source or self._open()
        for frame in source.frames():
            try:
                self._process(frame)
            except Unavailable:
                source.put_back()
                raise
            except (JetfleetError, InferenceError) as error:
                self._fail(error, frame)
            if self._ended:
                break
        if not self._frame_failed:
            self.status = JobStatus(state="running")

    def _open(self) -> Source:
        if (address := self._sources.get(self.job.source)) is None:
            raise JetfleetError(
                f"This device has no source {self.job.source!r}.",
                f"Add it under [sources] in agent.toml, which has {', '.join(self._sources) or 'none'}.",
            )
        return open_source(address, self._memory, (self.job.every_s or KEEP_OPEN_BELOW_S) < KEEP_OPEN_BELOW_S)

    def _process(self, frame: Frame) -> None:
        record, _ = self._desk.ask(self.job.model, partial(prepare, content=frame.content))
        self.counts["frames"] += 1
        self._frame_failed = False
        if random.random() < self.job.sample and (single := filtered(record, self.job.min_score)):
            self._outbox.hold("result", single | {"job": self.job.name} | ({"frame": frame.name} if frame.name else {}))

    def _fail(self, error: Exception, frame: Frame | None = None) -> None:
        self._frame_failed = frame is not None
        self.counts["errors"] += 1
        status = JobStatus(state="failing", problem=f"{frame.name}: {error}" if frame and frame.name else str(error))
        if status != self.status:
            log.warning("Job %s: %s", self.job.name, status.problem)
        self.status = status


class Jobs:
    def __init__(self, sources: Mapping[str, str], folder: Path, desk: Desk, outbox: Outbox) -> None:
        self._new_run = partial(Run, sources=sources, folder=folder, desk=desk, outbox=outbox)
        self._outbox = outbox
        self._runs: dict[str, Run] = {}
        self._closing: dict[str, threading.Thread] = {}
        self._scheduler = Scheduler(executors={"default": ThreadPoolExecutor(MAX_JOBS)})
        self._scheduler.add_listener(self._on_overtaken, EVENT_JOB_MAX_INSTANCES)

    def follow(self, jobs: Sequence[Job]) -> None:
        wanted, runs = {job.name: job for job in jobs}, dict(self._runs)
        for name in [name for name, run in runs.items() if wanted.get(name) != run.job]:
            self._scheduler.remove_job(name)
            self._summarise(run := runs.pop(name))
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
            self._summarise(run)

    def close(self) -> None:
        if self._scheduler.running:
            self._scheduler.shutdown(wait=False)
        for run in self._runs.values():
            run.close()

    def _summarise(self, run: Run) -> None:
        counts, run.counts = run.counts, Counter()
        if +counts:
            totals = {name: counts[name] for name in ("frames", "skipped", "errors")}
            self._outbox.hold("result", {"type": "job", "job": run.job.name, "model": run.job.model, **totals})

    def _on_overtaken(self, event: Any) -> None:
        if run := self._runs.get(event.job_id):
            run.overtaken()
