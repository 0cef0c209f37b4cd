"""Record which engine is running or loading, so that the next serving process knows which one caused a crash."""

import json
import mmap
import os
from contextlib import contextmanager, suppress
from typing import Dict, Iterator, List, Optional

from jetfleet_client.locations import hang_note

RECORD_BYTES = 64
KEPT_ENGINES = 64
BLANK = bytes(RECORD_BYTES)


class CrashMarker:
    def __init__(self, state_dir: str) -> None:
        folder = os.path.join(state_dir, "run")
        with open("/proc/sys/kernel/random/boot_id") as boot:
            self._boot = boot.read()[:8]  # a power cut is not the model's fault
        with open(os.path.join(folder, "running"), "a+b") as file:
            file.truncate(2 * RECORD_BYTES)
            self._record = mmap.mmap(file.fileno(), 2 * RECORD_BYTES)  # so that a request costs no system call
        self._path, self._sealed = os.path.join(folder, "crashes.json"), False
        self.crashes: Dict[str, int] = {}  # by build
        self.fatal: List[str] = []  # builds whose loading killed a process, which the next must not try too
        self.hung: List[str] = []  # builds in which a process stayed until it was killed
        with suppress(OSError, ValueError, KeyError, TypeError), open(self._path) as stored:
            saved = json.load(stored)
            self.crashes, self.fatal = dict(saved["crashes"]), list(saved["fatal"])
            self.hung = list(saved.get("hung", ()))
        running, loading = self._read(0), self._read(RECORD_BYTES)
        self.culprit = None if loading else running
        if loading:
            self.fatal = [*self.fatal, loading][-KEPT_ENGINES:]
        elif running:
            count = self.crashes.pop(running, 0) + 1
            self.crashes = dict([*self.crashes.items(), (running, count)][-KEPT_ENGINES:])
        self.culprit_hung = False
        with suppress(OSError):
            os.unlink(hang_note(state_dir))
            self.culprit_hung = self.culprit is not None
        if self.culprit and self.culprit_hung:
            self.hung = [*self.hung, self.culprit][-KEPT_ENGINES:]
        if loading or running:
            self._save()
        self._record[:] = BLANK * 2

    def mark(self, build: str) -> bytes:
        return "{} {}".format(self._boot, build).encode().ljust(RECORD_BYTES, b"\0")

    def enter(self, mark: bytes) -> None:
        if not self._sealed:
            self._record[:RECORD_BYTES] = mark

    def leave(self) -> None:
        self.enter(BLANK)

    def seal(self, mark: bytes) -> None:
        """Blame this engine for the crash that is about to happen, whatever runs after it."""
        self.enter(mark)
        self._sealed = True

    @contextmanager
    def loading(self, build: str) -> Iterator[None]:
        self._record[RECORD_BYTES:] = self.mark(build)
        try:
            yield
        finally:
            self._record[RECORD_BYTES:] = BLANK

    def forgive(self, build: str, crashes_too: bool) -> None:
        had_crashed = crashes_too and self.crashes.pop(build, 0)
        if had_crashed or build in self.fatal:
            self.fatal = [other for other in self.fatal if other != build]
            self.hung = [other for other in self.hung if other in self.crashes]
            self._save()

    def _read(self, offset: int) -> Optional[str]:
        words = self._record[offset : offset + RECORD_BYTES].rstrip(b"\0").decode(errors="replace").split()
        return words[1] if len(words) == 2 and words[0] == self._boot else None

    def _save(self) -> None:
        with suppress(OSError), open(self._path, "w") as stored:
            json.dump({"crashes": self.crashes, "fatal": self.fatal, "hung": self.hung}, stored)
