"""Send the files that the server lacks, and show the progress of a push."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import BLOCK_BYTES
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.output import console, note
from jetfleet_server.models.gathering import Gathered
from jetfleet_server.schemas.accuracy import ScoringProgress, SetUpload
from jetfleet_server.schemas.models import NOT_UPLOADED, PushRequest, PushView

MAX_ATTEMPTS = 10
PROGRESS_INTERVAL_S = 0.3
T = TypeVar("T")


class Uploads(Gathered):
    def add_test_set(self, path: Path, keypoints: tuple[int, int] | None) -> SetUpload:
        upload = super().add_test_set(path, keypoints)
        note(f"The test set: {self.test_set_source}.")
        return upload

    def _track(self, pictures: list[T]) -> Iterable[T]:
        with _bar(MofNCompleteColumn()) as bar:
            yield from bar.track(pictures, description="Reading the test set")

    def push(self, api: Api, request: PushRequest) -> PushView:
        return self.send(api, PushView, request.name, request, "models")

    def send(self, api: Api, answer: type[T], model: str, request: BaseModel, *path: str) -> T:
        """Upload, and post the request. Another push that shares a file may drop it, and it is then sent again."""
        body = request.model_dump(mode="json", exclude_unset=True)
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            self.upload(api)
            try:
                with _showing_progress(api, model):
                    return api.call("POST", answer, *path, json=body, wait_s=None)
            except JetfleetError as error:
                if not (attempts_left and error.cause.endswith(NOT_UPLOADED)):
                    raise
        raise AssertionError

    def upload(self, api: Api) -> None:
        missing = api.call("POST", list[str], "files", "missing", json=list(self.paths))
        with _bar(DownloadColumn(), TransferSpeedColumn()) as bar:
            task = bar.add_task("Uploading", total=sum(self.paths[sha256].stat().st_size for sha256 in missing))
            for sha256 in missing:
                path = self.paths[sha256]
                length = {"Content-Length": str(path.stat().st_size)}
                api.send("PUT", "files", sha256, content=_blocks(path, bar, task), headers=length, wait_s=600)


def _bar(*columns: ProgressColumn) -> Progress:
    terminal, title = console(stderr=True), TextColumn("{task.description}")
    return Progress(title, BarColumn(), *columns, console=terminal, transient=True, disable=not terminal.is_terminal)


@contextmanager
def _showing_progress(api: Api, model: str) -> Iterator[None]:
    def follow() -> None:
        while not done.wait(PROGRESS_INTERVAL_S):
            with suppress(JetfleetError):
                if (progress := api.get(ScoringProgress, "scoring-progress")).model == model:
                    bar.update(task, description="Scoring", completed=progress.done, total=progress.total)

    with _bar(TaskProgressColumn(), TimeRemainingColumn()) as bar, ThreadPoolExecutor(1) as pool:
        task, done = bar.add_task("The server is reading and running the model", total=None), threading.Event()
        if not bar.disable:
            pool.submit(follow)
        try:
            yield
        finally:
            done.set()


def _blocks(path: Path, bar: Progress, task: TaskID) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block
            bar.advance(task, len(block))
