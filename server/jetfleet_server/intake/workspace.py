"""The folder through which the server and its intake process talk."""

from pathlib import Path

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.storage import link_or_copy, sha256_of
from jetfleet_server.intake.operator_table import Survey
from jetfleet_server.schemas.accuracy import Evaluation, SetFacts, SetUpload
from jetfleet_server.schemas.models import PushRequest


class Job(Value):
    request: PushRequest
    base: Manifest | None = None
    known_digests: tuple[str, ...] = ()

    @property
    def model_files(self) -> tuple[File, ...]:
        return self.request.files or (self.base.original.files if self.base else ())


class Outcome(Value):
    manifest: Manifest | None = None
    survey: Survey | None = None
    duplicate_of: str | None = None
    warnings: tuple[str, ...] = ()
    sources: dict[str, list[str]] = Field(default_factory=dict)
    cause: str = ""
    remedy: str = ""


class ScoringJob(Value):
    manifests: tuple[Manifest, ...]  # the first is the one that was asked for
    upload: SetUpload | None  # given with this request, so that the first must suit it
    facts: SetFacts | None  # None for a set that is new


class ScoringOutcome(Value):
    facts: SetFacts | None = None
    scores: dict[str, tuple[Evaluation, dict[str, float]]] = Field(default_factory=dict)  # by digest; and by picture
    cause: str = ""
    remedy: str = ""


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.job = root / "job.json"
        self.outcome = root / "outcome.json"
        self.progress = root / "progress.json"

    def write_job(self, job: Job | ScoringJob) -> None:
        self.job.write_text(job.model_dump_json(exclude_unset=True))  # a setting that was not given must stay so

    def path(self, file: File) -> Path:
        return self.root / "files" / file.sha256

    def add(self, path: Path) -> File:
        """Offer a file that was made here for keeping."""
        file = File(name=path.name, sha256=sha256_of(path), size=path.stat().st_size)
        if not self.path(file).exists():
            link_or_copy(path, self.path(file))
        return file
