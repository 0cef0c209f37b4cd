"""Gathering a version's files from the operator's disk, and sending those that the server lacks."""

import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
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
from jetfleet_protocol.manifest import File
from jetfleet_protocol.storage import BLOCK_BYTES, sha256_of
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.output import console, note
from jetfleet_server.modelfiles.formats import require_onnx
from jetfleet_server.modelfiles.weights import weight_files
from jetfleet_server.schemas.accuracy import ScoringProgress, SetUpload
from jetfleet_server.schemas.models import MAX_FILE_BYTES, MAX_SAMPLES, NOT_UPLOADED, PushRequest, PushView

# Annotations, and what file managers leave.
CLUTTER = (".txt", ".xml", ".json", ".csv", ".yaml", ".yml", ".md", ".cache", ".db", ".ini")


MAX_ATTEMPTS = 10
PROGRESS_INTERVAL_S = 0.3
T = TypeVar("T")


class Uploads:
    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}

    def add(self, path: Path, name: str | None = None) -> File:
        _require_file(path)
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise JetfleetError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB.", "Split or shrink the model.")
        name = name or path.name.encode(errors="replace").decode()
        file = File(name=name, sha256=sha256_of(path), size=size)
        self.paths[file.sha256] = path
        return file

    def add_model(self, path: Path) -> tuple[File, ...]:
        """Add the graph and its weight files. What is not ONNX is refused here, before any of it is sent."""

        def size_of(name: str) -> int | None:
            return (path.parent / name).stat().st_size if (path.parent / name).is_file() else None

        if path.is_dir():
            inside = sorted(path.glob("*.onnx"))
            remedy = f"Name the model in it, such as {inside[0]}." if inside else "Export the model as an ONNX file."
            raise JetfleetError(f"{path} is a folder.", remedy)
        _require_file(path)
        require_onnx(path)
        return (
            self.add(path),
            *(self.add(path.parent / name, name) for name in weight_files(path, str(path), size_of)),
        )

    def add_all(self, path: Path | None) -> tuple[File, ...]:
        """Add a file, or the files under a folder, with numbers in their names sorted by value."""
        if path is None or not path.is_dir():
            return (self.add(path),) if path else ()
        inside = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        found = [
            f.as_posix()
            for f in inside
            if f.suffix.lower() not in CLUTTER and not re.search(r"(^|/)(\.|__)", f.as_posix())
        ]
        if not 0 < len(found) <= MAX_SAMPLES:
            raise JetfleetError(
                f"{path} holds {len(found)} pictures or arrays.",
                f"Give a folder of 1 to {MAX_SAMPLES}; eight are enough.",
            )
        found.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))
        return tuple(self.add(path / name, name.encode(errors="replace").decode()[-255:].lstrip("/")) for name in found)

    def add_test_set(self, path: Path, keypoints: tuple[int, int] | None) -> SetUpload:
        from jetfleet_server.modelfiles.testsets.pack import pack_test_set  # Pillow would slow every push's start

        weakref.finalize(self, shutil.rmtree, scratch := tempfile.mkdtemp(prefix="jetfleet-"))
        with _bar(MofNCompleteColumn()) as bar:
            track = partial(bar.track, description="Reading the test set")
            packed = pack_test_set(path, file := Path(scratch, "test-set"), keypoints, track)
        note(f"The test set: {packed.source}.")
        return SetUpload(file=self.add(file), classes=packed.classes, first_uses=packed.first_uses)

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


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise JetfleetError(f"{path} is {'not a file' if path.exists() else 'missing'}.", "Check the path.")


def _blocks(path: Path, bar: Progress, task: TaskID) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block
            bar.advance(task, len(block))
