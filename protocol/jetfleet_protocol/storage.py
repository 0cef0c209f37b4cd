"""Writing files so that a power cut leaves the old content or the new, never a mixture."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError

BLOCK_BYTES = 1 << 20


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            os.fchmod(descriptor, mode)
        move_durably(Path(temporary), path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def move_durably(source: Path, destination: Path) -> None:
    """Rename a file or a flat folder, with its content on the disk before its new name is."""
    for path in [*source.iterdir(), source] if source.is_dir() else [source]:
        _sync(path)
    source.replace(destination)
    _sync(destination.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link a file, or copy it. ONNX parsers want weights beside the graph by name, and refuse symbolic links."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


class FolderInUse(JetfleetError):
    """Another process holds the folder's lock."""


@contextmanager
def exclusive(lock: Path, program: str) -> Iterator[None]:
    """Hold a lock that the kernel releases however this process ends."""
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUse(f"Another {program} is already using {lock.parent}.", "Stop it first.") from None
        yield
