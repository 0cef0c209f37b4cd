"""Model files in a bucket. This machine's disk holds copies of those that it has fetched or stored lately."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from jetfleet_protocol.manifest import File
from jetfleet_protocol.storage import move_durably
from jetfleet_server.core.home import Home
from jetfleet_server.store.files import Files
from jetfleet_server.store.objects import Objects

COPY_LIFETIME_S = 7 * 86400


class BucketFiles(Files):
    def __init__(self, home: Home, objects: Objects) -> None:
        super().__init__(home)
        self._objects, self._copying = objects, threading.Lock()

    def path(self, sha256: str) -> Path:
        return self._copy(self._kept / sha256)

    def has(self, sha256: str) -> bool:
        return self._objects.has(f"files/{sha256}")

    def has_upload(self, sha256: str) -> bool:
        return self._objects.has(f"uploads/{sha256}")

    def read(self, sha256: str, offset: int, length: int) -> bytes:
        """Read from the local copy. While that is being made, read from the bucket, so that devices need not wait."""
        with suppress(FileNotFoundError):
            return super().read(sha256, offset, length)
        data = self._objects.read(f"files/{sha256}", offset, length)
        if self._copying.acquire(blocking=False):
            threading.Thread(target=self._copy_meanwhile, args=(sha256,), daemon=True).start()
        return data

    def keep(self, file: File, source: Path) -> None:
        if not self.has(file.sha256):
            self._objects.put(f"files/{file.sha256}", source)
        super().keep(file, source)

    def drop(self, digests: Iterable[str]) -> None:
        for sha256 in digests:
            self._objects.drop(f"files/{sha256}")
            super().drop([sha256])

    def drop_uploads(self, files: Iterable[File]) -> None:
        for file in files:
            self._objects.drop(f"uploads/{file.sha256}")
            super().drop_uploads([file])

    def drop_stale(self) -> None:
        super().drop_stale()
        for path in self._kept.iterdir():
            if time.time() - path.stat().st_mtime > COPY_LIFETIME_S and self.has(path.name):
                path.unlink()

    def fill_bucket(self) -> int:
        """Upload the files that only this disk has, and return how many there were."""
        lacking = [path for path in self._kept.iterdir() if not self.has(path.name)]
        for path in lacking:
            self._objects.put(f"files/{path.name}", path)
        return len(lacking)

    def _upload_path(self, sha256: str) -> Path:
        return self._copy(self._uploads / sha256)

    def _hold_upload(self, sha256: str, draft: Path) -> None:
        self._objects.put(f"uploads/{sha256}", draft)
        super()._hold_upload(sha256, draft)

    def _copy(self, path: Path) -> Path:
        if not path.exists():
            with self.scratch() as scratch:
                self._objects.get(f"{path.parent.name}/{path.name}", draft := Path(scratch, "copy"))
                move_durably(draft, path)
        return path

    def _copy_meanwhile(self, sha256: str) -> None:
        try:
            with suppress(OSError):
                self.path(sha256)
        finally:
            self._copying.release()
