"""Gather a version's files from a disk, and make the request that pushes them."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File
from jetfleet_protocol.storage import sha256_of
from jetfleet_protocol.textfiles import validated
from jetfleet_server.modelfiles import metadata
from jetfleet_server.modelfiles.description import Description
from jetfleet_server.modelfiles.formats import require_onnx
from jetfleet_server.modelfiles.labels import Labels, read_labels
from jetfleet_server.modelfiles.weights import weight_files
from jetfleet_server.schemas.accuracy import SetUpload
from jetfleet_server.schemas.models import MAX_FILE_BYTES, MAX_SAMPLES, PushRequest

# Annotations, and what file managers leave.
CLUTTER = (".txt", ".xml", ".json", ".csv", ".yaml", ".yml", ".md", ".cache", ".db", ".ini")


T = TypeVar("T")


class Gathered:
    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}
        self.test_set_source = ""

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
        packed = pack_test_set(path, file := Path(scratch, "test-set"), keypoints, self._track)
        self.test_set_source = packed.source
        return SetUpload(file=self.add(file), classes=packed.classes, first_uses=packed.first_uses)

    def request(self, name: str, model: Path | None, description: Description, remark: str = "") -> PushRequest:
        given = description.labels
        labels = read_labels(given, description.encoding) if isinstance(given, Path) else Labels(list(given or ()))
        values: dict[str, object] = {
            "name": name,
            "note": remark,
            "base": description.base,
            "files": self.add_model(model) if model else (),
            "samples": self.add_all(description.samples),
            "expected": self.add_all(description.expected),
            "labels": labels.names,
            "labels_from_one": labels.from_one,
            "metadata": metadata.beside(model) if model and description.task != RAW else None,
            "calibration_cache": description.calibration_cache and self.add(description.calibration_cache),
            "settings": description.settings,
        }
        if description.test_set:
            stated = metadata.in_onnx(model) if model else None
            keypoints = description.keypoints or (stated.settings.keypoints if stated else None)
            values["test_set"] = self.add_test_set(description.test_set, keypoints)
        return validated(PushRequest, values, "Options")

    def _track(self, pictures: list[T]) -> Iterable[T]:
        return pictures


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise JetfleetError(f"{path} is {'not a file' if path.exists() else 'missing'}.", "Check the path.")
