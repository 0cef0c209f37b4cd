"""TensorRT's timing caches, one for each model: this device's own, and the one that its platform shares."""

import hashlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jetfleet_agent.remote import direct
from jetfleet_agent.state.credentials import Credentials
from jetfleet_protocol.encoding import MAX_ATTACHMENT_BYTES
from jetfleet_protocol.enrolment import TIMINGS_PATH
from jetfleet_protocol.storage import move_durably, write_atomically

log = logging.getLogger(__name__)

MAX_BYTES = 128 << 20
NEWS_SHARE = 0.05  # a cache whose size changed by less has learnt too little to be worth sending


class Start(NamedTuple):
    path: Path | None = None
    shared: str | None = None  # the digest of the server's; empty if it has none, None if it was not reached


class Timings:
    def __init__(self, folder: Path, credentials: Credentials, may_share: Callable[[], bool]) -> None:
        self._folder, self._credentials, self._may_share = folder, credentials, may_share
        self._to_replace: dict[Path, str] = {}

    def start(self, model: str, fingerprint: str, scratch: Path) -> Start:
        """Choose a build's cache: the shared one unless ours descends from it, or failing both another model's."""
        own = self._path(model, fingerprint)
        known = _origin(own).read_text(errors="replace") if own.exists() and _origin(own).exists() else ""
        answer = self._call("GET", model, fingerprint, known=known) if self._may_share() else None
        if answer and answer.content and _unpack(answer.content, scratch / "shared"):
            log.info("Building %s with the timing cache of its platform", model)
            return Start(scratch / "shared", answer.tag)
        others = self._folder.glob(f"*.{fingerprint}.cache")
        path = max(others, key=lambda path: (path == own, path.stat().st_mtime), default=None)
        return Start(None if answer and answer.content else path, answer.tag if answer else None)

    def keep(self, model: str, fingerprint: str, new: Path, start: Start) -> None:
        """Keep a build's cache, unless it has grown too large, and delete those of other platforms."""
        own, before = self._path(model, fingerprint), start.path.stat().st_size if start.path else 0
        for old in set(self._folder.iterdir()) - set(self._folder.glob(f"*.{fingerprint}.*")):
            old.unlink()
        if not new.exists() or (size := new.stat().st_size) > MAX_BYTES:
            own.unlink(missing_ok=True)
            return
        move_durably(new, own)
        if start.shared is not None:
            write_atomically(_origin(own), start.shared.encode())
            if not start.shared or abs(size - before) > NEWS_SHARE * before:
                self._to_replace[own] = start.shared

    def share(self, model: str, fingerprint: str) -> None:
        """Upload the cache in the background. Call it once the engine has passed its check."""
        if (replaces := self._to_replace.pop(self._path(model, fingerprint), None)) is not None:
            threading.Thread(target=self._upload, args=(model, fingerprint, replaces), daemon=True).start()

    def _upload(self, model: str, fingerprint: str, replaces: str) -> None:
        import zstandard

        own, present = self._path(model, fingerprint), self._call("GET", model, fingerprint, known="*")
        if present is None or present.tag != replaces:  # another device was first
            return
        with suppress(OSError):
            digest = hashlib.sha256(content := zstandard.compress(own.read_bytes())).hexdigest()
            fits = len(content) <= MAX_ATTACHMENT_BYTES
            if fits and self._call("POST", model, fingerprint, content, sha256=digest, replaces=replaces):
                write_atomically(_origin(own), digest.encode())
                log.info("Shared the timing cache of %s, in %d bytes", model, len(content))

    def _call(
        self, method: str, model: str, fingerprint: str, body: bytes | None = None, **query: str
    ) -> direct.Answer | None:
        return direct.call(self._credentials, method, TIMINGS_PATH, body, model=model, fingerprint=fingerprint, **query)

    def _path(self, model: str, fingerprint: str) -> Path:
        return self._folder / f"{model}.{fingerprint}.cache"


def _origin(cache: Path) -> Path:
    return cache.with_suffix(".origin")


def _unpack(content: bytes, path: Path) -> bool:
    import zstandard

    with suppress(zstandard.ZstdError), path.open("wb") as file:
        for block in zstandard.ZstdDecompressor().read_to_iter(content):
            if file.write(block) and file.tell() > MAX_BYTES:
                return False
        return file.tell() > 0
    return False
