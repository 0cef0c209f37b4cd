"""Accept a pushed model whole, or store nothing of it."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.storage import link_or_copy
from jetfleet_server.core.config import Config
from jetfleet_server.core.cpu_affinity import use_all_cores
from jetfleet_server.core.errors import ClientGone, Conflict, TooMany
from jetfleet_server.intake.workspace import Job, Outcome, Workspace
from jetfleet_server.models.storage import add_version, complete_version, find_version, list_versions
from jetfleet_server.schemas.models import NOT_UPLOADED, PushRequest
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.models import ModelVersion

POLL_S = 0.05


MAX_WAITING = 8


class PushQueue:
    """Lets one push or pruning run at a time. Few may wait, since each takes a thread from the other requests."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._places, self._running = threading.BoundedSemaphore(1 + MAX_WAITING), threading.Lock()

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
        with queue.place(), self._files.scratch() as scratch:
            # Before it waits, since an earlier push that shares one of the uploads drops it when it ends.
            if missing := self._link(request.uploads, workspace := Workspace(Path(scratch))):
                raise Conflict(f"{missing.name} {NOT_UPLOADED}", "Push again.")
            try:
                with queue.turn(self._require_client):
                    return self._admit(request, workspace)
            finally:
                self._files.drop_uploads(request.uploads)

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
        outcome = self._run_intake(workspace)
        if outcome.duplicate_of:
            return Pushed(known[outcome.duplicate_of], False, outcome.sources)
        if outcome.manifest is None or outcome.survey is None:
            raise JetfleetError(outcome.cause, outcome.remedy)
        for file in outcome.manifest.files:
            self._files.keep(file, workspace.path(file))
        with self._database.write() as session:
            details = outcome.manifest, outcome.survey, list(outcome.warnings)
            if lacking := known.get(outcome.manifest.digest):
                return Pushed(complete_version(session, lacking.id, *details), False, outcome.sources)
            return Pushed(add_version(session, *details), True, outcome.sources)

    def _run_intake(self, workspace: Workspace) -> Outcome:
        limit_mb = self._config.intake_memory_mb or (psutil.virtual_memory().total >> 20) * 3 // 4
        deadline = time.monotonic() + self._config.intake_deadline_s
        command = [sys.executable, "-m", "jetfleet_server.intake.main", str(workspace.root)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=workspace.root) as child:
            try:
                use_all_cores(child.pid)
                while child.poll() is None:
                    self._require_client()
                    with suppress(psutil.NoSuchProcess):
                        memory = psutil.Process(child.pid).memory_info()
                        if (memory.rss - memory.shared) >> 20 > limit_mb:
                            raise JetfleetError(
                                f"Reading and running the model takes over {limit_mb} MiB on the server.",
                                "Use smaller samples, or raise intake_memory_mb in server.toml.",
                            )
                    if time.monotonic() > deadline:
                        raise JetfleetError(
                            f"Reading and running the model takes over {self._config.intake_deadline_s:g} s.",
                            "Use fewer samples, or raise intake_deadline_s in server.toml.",
                        )
                    time.sleep(POLL_S)
            finally:
                child.kill()
        if not workspace.outcome.exists():
            raise JetfleetError(
                f"The process that reads the model ended with status {child.returncode}.",
                "Check the model with onnx.checker; the server's log may say more.",
            )
        return Outcome.model_validate_json(workspace.outcome.read_bytes())
