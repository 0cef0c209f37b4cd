"""One job's turns: take frames from its source, run the model on them, and store results and errors."""

import logging
import random
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy.exc import OperationalError

from jetfleet_agent.answers.local_inference import LocalInference
from jetfleet_agent.answers.records import filtered
from jetfleet_agent.jobs.folder import Folder
from jetfleet_agent.jobs.progress import CANNOT_STORE, Progress, Waiting
from jetfleet_agent.jobs.sources import Ended, Frame, NotAFrame, Source
from jetfleet_agent.state.outbox import Outbox
from jetfleet_client import InferenceError, Unavailable, UnknownModel
from jetfleet_client.connection import ENDED_DURING_REQUEST
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import Job, JobStatus, require_storable

log = logging.getLogger(__name__)

KEEP_OPEN_BELOW_S = 10
CRASHES_BEFORE_ERROR = 3
DEVICE_FAULTS = ("out_of_memory", "gpu_fault", "build_only", "damaged")
PAUSE_PER_INFERENCE = 3  # beside an application, a backlog takes at most a quarter of the model's time
LEAST_SHOWN_BACKLOG = 100


class Run:
    def __init__(
        self,
        job: Job,
        sources: Mapping[str, str],
        progress: Progress,
        inference: LocalInference,
        outbox: Outbox,
        applications_active: Callable[[], bool],
    ) -> None:
        self.job = job
        self.predecessor: threading.Thread | None = None
        self._sources, self._progress, self._inference, self._outbox = sources, progress, inference, outbox
        self._applications_active = applications_active
        self._status, self._counts = JobStatus(state="waiting"), Counter[str]()
        self._source: Source | None = None
        self._busy, self._stop = threading.Lock(), threading.Event()
        self._frame_failed = False
        self._crashes: Counter[str | None] = Counter()

    @property
    def status(self) -> JobStatus:
        """The backlog is rounded, because each change of status costs a message."""
        backlog = self._source.backlog if self._source else 0
        shown = round(backlog, 1 - len(str(backlog))) if backlog >= LEAST_SHOWN_BACKLOG else 0
        missing = None if self.job.source in self._sources else self.job.source
        return self._status.model_copy(update={"backlog": shown, "missing_source": missing})

    def turn(self) -> None:
        with self._busy:
            if self._stop.is_set():
                return
            try:
                self._take_frames()
            except Ended:
                self._status = JobStatus(state="finished")
            except Waiting as reason:
                self._status = JobStatus(state="waiting", problem=str(reason))
            except OperationalError:
                self._status = JobStatus(state="waiting", problem=CANNOT_STORE)
            except (JetfleetError, InferenceError, OSError) as error:
                self._fail(error)
            except Exception as error:  # its text could hold the source's password
                self._fail(JetfleetError(f"The source failed with {type(error).__name__}.", "Check it in agent.toml."))
            if source := self._source:
                self._counts["skipped"], source.skipped = self._counts["skipped"] + source.skipped, 0

    def overtaken(self) -> None:
        """Count a turn that came while the last one was still running."""
        self._counts["skipped"] += bool(self._source and self._source.live)

    def summarise(self) -> None:
        counts, self._counts, source = self._counts, Counter(), self._source
        if +counts or (source and source.backlog):
            totals = {name: counts[name] for name in ("frames", "skipped", "errors")}
            files = {"backlog": source.backlog, "ignored": source.ignored} if isinstance(source, Folder) else {}
            self._outbox.hold("result", self._heading("job") | totals | files)

    def close(self, forget: bool = False) -> None:
        self._stop.set()
        with self._busy:
            if self._source:
                self._source.close()
        if self.predecessor:
            self.predecessor.join()
        if forget:
            with suppress(OperationalError):  # the agent's next start forgets it
                self._progress.forget()

    def _take_frames(self) -> None:
        self._require_model()
        if self.predecessor:  # it may be in the middle of a file
            self.predecessor.join()
        source = self._source = self._source or self._open()
        for frame in source.frames():
            self._take(frame)
            if self._stop.is_set():
                return
        if not self._frame_failed:
            self._status = JobStatus(state="running")

    def _require_model(self) -> None:
        manifest = self._inference.require_active(self.job.model).manifest
        if self.job.sample:
            require_storable(manifest)

    def _open(self) -> Source:
        """Open the job's source.

        Only the device's own configuration names sources, so the server cannot choose a path or URL.
        """
        if (address := self._sources.get(self.job.source)) is None:
            raise JetfleetError(
                f"This device has no source {self.job.source!r}.",
                f"Add it under [sources] in agent.toml, which has {', '.join(self._sources) or 'none'}.",
            )
        if address.lower().startswith(("http://", "https://")):
            from jetfleet_agent.jobs.snapshots import Snapshot  # httpx would be a tenth of an idle agent's memory

            return Snapshot(address)
        if address.startswith("/") and not Path(address).exists():
            raise JetfleetError(f"{address} does not exist.", "Create it, or correct agent.toml.")
        if Path(address).is_dir():
            self._progress.migrate()
            return Folder(address, self._progress, self._stop)
        try:
            from jetfleet_agent.jobs import recording, video
        except ImportError as error:
            raise JetfleetError(f"Video needs OpenCV ({error}).", "Install jetfleet's `video` extra.") from None
        if Path(address).is_file():
            return recording.Recording(address, self._progress, self._stop)
        return video.Live(address, (self.job.every_s or KEEP_OPEN_BELOW_S) < KEEP_OPEN_BELOW_S)

    def _take(self, frame: Frame) -> None:
        """Store the frame's result or its error. A fault that is not the frame's is raised, and a file then waits."""
        try:
            record = self._ask(frame)
            single = filtered(record, self.job.min_score) if random.random() < self.job.sample else None
            self._store(frame, single)
        except (JetfleetError, InferenceError) as error:
            if isinstance(error, InferenceError) and _is_the_devices(error) and not self._keeps_crashing(frame, error):
                self._counts["skipped"] += frame.done is None
                raise
            self._require_model()
            if frame.done:
                self._store(frame, self._heading("error") | {"error": str(error)})
            self._fail(error, frame)
            return
        self._counts["frames"] += 1
        self._frame_failed, self._status = False, JobStatus(state="running")
        if frame.done and self._applications_active():
            self._stop.wait(PAUSE_PER_INFERENCE * record["latency_ms"] / 1e3)

    def _ask(self, frame: Frame) -> dict[str, Any]:
        if isinstance(frame.content, JetfleetError):
            raise frame.content
        record, outputs = self._inference.ask(self.job.model, frame.content)
        if self.job.sample and record["predictions"] is None:
            values = sum(array.size for array in outputs.values())
            require_storable(self._inference.require_active(self.job.model).manifest, values)
        return record

    def _store(self, frame: Frame, record: dict[str, Any] | None) -> None:
        record = record and record | {"job": self.job.name} | ({"frame": frame.name} if frame.name else {})
        if frame.done:
            self._progress.record(frame.done, record)
        elif record:
            self._outbox.hold("result", record)

    def _keeps_crashing(self, frame: Frame, error: InferenceError) -> bool:
        """Say whether this file has ended the serving process too often. It must not hold up the files behind it."""
        crashed = str(error) == ENDED_DURING_REQUEST or error.kind == "gpu_fault"
        self._crashes = Counter({frame.name: self._crashes[frame.name] + crashed})
        return frame.done is not None and self._crashes[frame.name] >= CRASHES_BEFORE_ERROR

    def _heading(self, kind: str) -> dict[str, Any]:
        return {"type": kind, "job": self.job.name, "model": self.job.model}

    def _fail(self, error: Exception, frame: Frame | None = None) -> None:
        self._counts["errors"] += 1
        if isinstance(error, NotAFrame):
            return
        self._frame_failed = frame is not None
        status = JobStatus(state="failing", problem=f"{frame.name}: {error}" if frame and frame.name else str(error))
        if status != self._status:
            log.warning("Job %s: %s", self.job.name, status.problem)
        self._status = status


def _is_the_devices(error: InferenceError) -> bool:
    """Say whether a fault lies with the device, so that the same frame can succeed later."""
    return isinstance(error, Unavailable | UnknownModel) or error.kind in DEVICE_FAULTS
