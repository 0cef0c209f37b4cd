"""Accept a pushed model whole, or store nothing of it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.storage import link_or_copy
from jetfleet_server.core.config import Config
from jetfleet_server.core.errors import ClientGone, Conflict, TooMany
from jetfleet_server.intake.workspace import Job, Outcome, ScoringOutcome, Workspace
from jetfleet_server.models.intake_process import POLL_S, run_intake
from jetfleet_server.models.scores import require_set, scoring_job, store_scores
from jetfleet_server.models.storage import add_version, complete_version, find_version, list_versions
from jetfleet_server.schemas.accuracy import ScoringProgress, SetUpload
from jetfleet_server.schemas.models import NOT_UPLOADED, PushRequest
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.models import ModelVersion

MAX_WAITING = 8


class PushQueue:
    """Lets one push or pruning run at a time. Few may wait, since each takes a thread from the other requests."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._places, self._running = threading.BoundedSemaphore(1 + MAX_WAITING), threading.Lock()
        self.workspace: Workspace | None = None  # of the push that last had its turn

    def progress(self) -> ScoringProgress:
        with suppress(FileNotFoundError):
            if workspace := self.workspace:
                return ScoringProgress.model_validate_json(workspace.progress.read_bytes())
        return ScoringProgress()

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._places.acquire(blocking=False):
            raise TooMany(f"{MAX_WAITING} pushes are already waiting.", "Try again when some have ended.")
        try:
            yield
        finally:
            self._places.release()

    @contextmanager
    def turn(self, keep_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """`keep_waiting` raises to give up."""
        while not self._running.acquire(timeout=POLL_S):
            keep_waiting()
        try:
            with self._database.keeping_files():
                yield
        finally:
            self._running.release()


class Pushed(NamedTuple):
    version: ModelVersion
    created: bool
    sources: dict[str, list[str]]


class Push:
    def __init__(self, config: Config, database: Database, files: Files, client_gone: threading.Event) -> None:
        self._config, self._database, self._files, self._client_gone = config, database, files, client_gone

    def accept(self, queue: PushQueue, request: PushRequest) -> Pushed:
        with self._turn(queue, request.uploads) as workspace:
            return self._admit(request, workspace)

    def score(self, queue: PushQueue, reference: str, upload: SetUpload | None) -> ModelVersion:
        """Score a version that exists, on the model's test set or on a new one."""
        with self._turn(queue, [upload.file] if upload else []) as workspace:
            with self._database.read() as session:
                version = find_version(session, reference)
                if not upload:
                    require_set(session, version.name)
            if scores := self._scores(version.manifest(), upload, workspace):
                with self._database.write() as session:
                    store_scores(session, version.name, scores)
            return version

    @contextmanager
    def _turn(self, queue: PushQueue, uploads: Sequence[File]) -> Iterator[Workspace]:
        with queue.place(), self._files.scratch() as scratch:
            # Before it waits, since an earlier push that shares one of the uploads drops it when it ends.
            if missing := self._link(uploads, workspace := Workspace(Path(scratch))):
                raise Conflict(f"{missing.name} {NOT_UPLOADED}", "Push again.")
            try:
                with queue.turn(self._require_client):
                    queue.workspace = workspace
                    yield workspace
            finally:
                self._files.drop_uploads(uploads)

    def _require_client(self) -> None:
        if self._client_gone.is_set():
            raise ClientGone("The client disconnected, so its push was cancelled.")

    def _link(self, files: Iterable[File], workspace: Workspace) -> File | None:
        """Put the files in the workspace. Return one that the server does not have."""
        for file in (file for file in files if not workspace.path(file).exists()):
            with suppress(FileNotFoundError):
                if (source := self._files.find(file.sha256)) and source.stat().st_size == file.size:
                    link_or_copy(source, workspace.path(file))
                    continue
            return file
        return None

    def _base(self, reference: str, workspace: Workspace) -> Manifest:
        with self._database.read() as session:
            base = find_version(session, reference).manifest()
        if self._link((*base.original.files, *base.companions), workspace):
            raise Conflict(f"The server lacks the files of {base.reference}.", "Push it again, or use another version.")
        return base

    def _admit(self, request: PushRequest, workspace: Workspace) -> Pushed:
        base = self._base(request.base, workspace) if request.base else None
        with self._database.read() as session:
            known = {version.digest: version for version in list_versions(session, request.name)}
        whole = [
            digest
            for digest, version in known.items()
            if all(self._files.has(f.sha256) for f in version.manifest().files) and version.has_files
        ]
        workspace.write_job(Job(request=request, base=base, known_digests=tuple(whole)))
        outcome = Outcome.model_validate_json(run_intake("main", workspace, self._config, self._require_client))
        same = known[outcome.duplicate_of] if outcome.duplicate_of else None
        if not (manifest := same.manifest() if same else outcome.manifest):
            raise JetfleetError(outcome.cause, outcome.remedy)
        scores = self._scores(manifest, request.test_set, workspace)
        for file in () if same else manifest.files:
            self._files.keep(file, workspace.path(file))
        with self._database.write() as session:
            version = same
            if not version:
                assert outcome.survey
                details, lacking = (manifest, outcome.survey, list(outcome.warnings)), known.get(manifest.digest)
                version = complete_version(session, lacking.id, *details) if lacking else add_version(session, *details)
            version = session.get_one(ModelVersion, version.id)
            version.note = version.note or request.note
            if scores:
                store_scores(session, manifest.name, scores)
        return Pushed(version, manifest.digest not in known, outcome.sources)

    def _scores(self, manifest: Manifest, upload: SetUpload | None, workspace: Workspace) -> ScoringOutcome | None:
        """Score what needs it, and keep the set's files."""
        with self._database.read() as session:
            job = scoring_job(session, self._files, manifest, upload)
        if job is None:
            return None
        needed = [file for each in job.manifests for file in (*each.original.files, each.task.labels) if file]
        if missing := self._link([*needed, *([job.facts.file] if job.facts else ())], workspace):
            raise Conflict(f"The server lacks {missing.name}, which it needs for scoring.", "Push that again.")
        workspace.write_job(job)
        outcome = ScoringOutcome.model_validate_json(
            run_intake("scoring", workspace, self._config, self._require_client)
        )
        if outcome.facts is None:
            raise JetfleetError(outcome.cause, outcome.remedy)
        for file in () if job.facts else (outcome.facts.file, outcome.facts.part):
            self._files.keep(file, workspace.path(file))
        return outcome
