"""Record which engines are running or loading, so that the next serving process knows which one caused a crash.

A crash while several ran is blamed on none. They then run apart from all others, so the next crash has one cause.
"""

import json
import mmap
import os
import time
from contextlib import contextmanager, suppress
from typing import Container, Dict, Iterator, List, Optional

from jetfleet_client.locations import hang_note

RECORD_BYTES = 64
MAX_RUNNING = 32
LOADING, HUNG, FIRST_RUNNING = 0, 1, 2
RECORDS = FIRST_RUNNING + MAX_RUNNING
KEPT_ENGINES = 64
APART_FOR_S = 86400
BLANK = bytes(RECORD_BYTES)


class CrashMarker:
    def __init__(self, state_dir: str) -> None:
        folder = os.path.join(state_dir, "run")
        with open("/proc/sys/kernel/random/boot_id") as boot:
            self._boot = boot.read()[:8]  # a power cut is not the model's fault
        with open(os.path.join(folder, "engines"), "a+b") as file:
            file.truncate(RECORDS * RECORD_BYTES)
            self._record = mmap.mmap(file.fileno(), RECORDS * RECORD_BYTES)  # so that a request costs no system call
        self._path, self.sealed = os.path.join(folder, "crashes.json"), False
        self.free_slots = list(range(FIRST_RUNNING, RECORDS))
        self.crashes: Dict[str, int] = {}  # by build
        self.fatal: List[str] = []  # builds whose loading killed a process, which the next must not try too
        self.hung: List[str] = []  # builds in which a process stayed until it was killed
        with suppress(OSError, ValueError, KeyError, TypeError), open(self._path) as stored:
            saved = json.load(stored)
            self.crashes, self.fatal = dict(saved["crashes"]), list(saved["fatal"])
            self.hung = list(saved.get("hung", ()))
        hung, loading = bool(self._read(HUNG)), self._read(LOADING)
        with suppress(OSError):
            os.unlink(hang_note(state_dir))
            hung = True
        running = {build for build in map(self._read, self.free_slots) if build}
        self.culprit = next(iter(running)) if len(running) == 1 and (not loading or self._read(HUNG)) else None
        self.culprit_hung = hung and self.culprit is not None
        if self.culprit:
            count = self.crashes.pop(self.culprit, 0) + 1
            self.crashes = dict([*self.crashes.items(), (self.culprit, count)][-KEPT_ENGINES:])
            self.hung = [*self.hung, self.culprit][-KEPT_ENGINES:] if hung else self.hung
        elif loading and not running:
            self.fatal = [*self.fatal, loading][-KEPT_ENGINES:]
        if loading or self.culprit:
            self._save()
        self.apart = running | set(self.crashes)  # builds that overlap with no other
        self._apart_until = time.monotonic() + APART_FOR_S
        self._record[:] = BLANK * RECORDS

    def mark(self, build: str) -> bytes:
        return "{} {}".format(self._boot, build).encode()[:RECORD_BYTES].ljust(RECORD_BYTES, b"\0")

    def enter(self, mark: bytes) -> int:
        slot = self.free_slots.pop()
        self._write(slot, mark)
        return slot

    def leave(self, slot: int) -> None:
        self._write(slot, BLANK)
        self.free_slots.append(slot)

    def seal(self, hung_slots: Optional[Container[int]] = None) -> None:
        """Keep the record as it is, since the process is about to end. After a hang, keep only those that hung."""
        if hung_slots is not None:
            self._write(HUNG, self.mark("hung"))
            for slot in range(FIRST_RUNNING, RECORDS):
                if slot not in hung_slots:
                    self._write(slot, BLANK)
        self.sealed = True

    @contextmanager
    def loading(self, build: str) -> Iterator[None]:
        self._write(LOADING, self.mark(build))
        try:
            yield
        finally:
            self._write(LOADING, BLANK)

    def forgive(self, build: str, crashes_too: bool) -> None:
        had_crashed = crashes_too and self.crashes.pop(build, 0)
        if had_crashed or build in self.fatal:
            self.fatal = [other for other in self.fatal if other != build]
            self.hung = [other for other in self.hung if other in self.crashes]
            self._save()

    def expire(self) -> None:
        """Let all overlap again after a day with no crash, which may have been no model's doing."""
        if time.monotonic() > self._apart_until:
            self.apart.clear()

    def _write(self, slot: int, mark: bytes) -> None:
        if not self.sealed:
            self._record[slot * RECORD_BYTES : (slot + 1) * RECORD_BYTES] = mark

    def _read(self, slot: int) -> Optional[str]:
        record = self._record[slot * RECORD_BYTES : (slot + 1) * RECORD_BYTES]
        words = record.rstrip(b"\0").decode(errors="replace").split()
        return words[1] if len(words) == 2 and words[0] == self._boot else None

    def _save(self) -> None:
        with suppress(OSError), open(self._path, "w") as stored:
            json.dump({"crashes": self.crashes, "fatal": self.fatal, "hung": self.hung}, stored)
