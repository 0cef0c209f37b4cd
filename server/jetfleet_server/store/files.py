"""Model files, named by their SHA-256. An upload joins them only once its version is accepted."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from anyio import to_thread

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.storage import move_durably
from jetfleet_server.core.home import Home
from jetfleet_server.schemas.models import MAX_FILE_BYTES

RESERVED_BYTES = 256 << 20
UPLOAD_LIFETIME_S = 24 * 3600


class Files:
    """Model files on this machine's disk."""

    def __init__(self, home: Home) -> None:
        self._kept, self._uploads = home.files, home.uploads

    def path(self, sha256: str) -> Path:
        return self._kept / sha256

    def has(self, sha256: str) -> bool:
        return (self._kept / sha256).exists()

    def has_upload(self, sha256: str) -> bool:
        return (self._uploads / sha256).exists()

    def find(self, sha256: str) -> Path | None:
        if self.has(sha256):
            return self.path(sha256)
        return self._upload_path(sha256) if self.has_upload(sha256) else None

    def read(self, sha256: str, offset: int, length: int) -> bytes:
        with (self._kept / sha256).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def labels(self, manifest: Manifest) -> list[str]:
        file = manifest.task.labels
        return self.path(file.sha256).read_text(encoding="utf-8").splitlines() if file else []

    async def receive(self, sha256: str, size: int, blocks: AsyncIterator[bytes]) -> None:
        if size > MAX_FILE_BYTES:
            raise JetfleetError(f"A file may have at most {MAX_FILE_BYTES >> 30} GiB.", "Split or shrink the model.")
        if shutil.disk_usage(self._uploads).free < size + RESERVED_BYTES:
            raise JetfleetError("The server's disk is too full for this file.", "Free space there, and push again.")
        digest = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=self._uploads) as scratch:
            with (draft := Path(scratch, "upload")).open("wb") as file:
                async for block in blocks:
                    digest.update(block)
                    file.write(block)
            if digest.hexdigest() != sha256:
                raise JetfleetError("The file changed while it was being uploaded.", "Push again.")
            await to_thread.run_sync(self._hold_upload, sha256, draft)

    def keep(self, file: File, source: Path) -> None:
        if not (self._kept / file.sha256).exists():
            move_durably(source, self._kept / file.sha256)

    def drop(self, digests: Iterable[str]) -> None:
        for sha256 in digests:
            (self._kept / sha256).unlink(missing_ok=True)

    def drop_uploads(self, files: Iterable[File]) -> None:
        for file in files:
            (self._uploads / file.sha256).unlink(missing_ok=True)

    def drop_stale(self) -> None:
        for path in self._uploads.iterdir():
            if time.time() - path.stat().st_mtime > UPLOAD_LIFETIME_S:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def scratch(self) -> "tempfile.TemporaryDirectory[str]":
        """Make a temporary folder on the same disk, so that files can be linked into it and moved out."""
        return tempfile.TemporaryDirectory(dir=self._uploads)

    def _upload_path(self, sha256: str) -> Path:
        return self._uploads / sha256

    def _hold_upload(self, sha256: str, draft: Path) -> None:
        move_durably(draft, self._uploads / sha256)
