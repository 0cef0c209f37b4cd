"""Which engine was running when a serving process died. It survives the process, and counts its deaths."""

import json
import mmap
import os
from contextlib import suppress
from typing import Dict

RECORD_BYTES = 64
KEPT_ENGINES = 64


class BlackBox:
    def __init__(self, folder: str) -> None:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            self._boot = boot.read()[:8]  # a power cut is not the model's fault
        with open(os.path.join(folder, "running"), "a+b") as file:
            file.truncate(RECORD_BYTES)
            self._record = mmap.mmap(file.fileno(), RECORD_BYTES)  # so that a request costs no system call
        self._path = os.path.join(folder, "crashes.json")
        self.crashes: Dict[str, int] = {}  # by build
        with suppress(OSError, ValueError), open(self._path) as stored:
            self.crashes = dict(json.load(stored))
        words = self._record[:].rstrip(b"\0").decode(errors="replace").split()
        self.culprit = words[1] if len(words) == 2 and words[0] == self._boot else None
        self._sealed = False
        if self.culprit:
            self._blame(self.culprit)
        self.leave()

    def enter(self, build: str) -> None:
        if not self._sealed:
            self._record[:] = "{} {}".format(self._boot, build).encode().ljust(RECORD_BYTES, b"\0")

    def leave(self) -> None:
        if not self._sealed:
            self._record[:] = bytes(RECORD_BYTES)

    def seal(self) -> None:
        """This process is about to end because of the engine that is running."""
        self._sealed = True

    def _blame(self, build: str) -> None:
        count = self.crashes.pop(build, 0) + 1
        self.crashes = dict([*self.crashes.items(), (build, count)][-KEPT_ENGINES:])
        self._save()

    def forgive(self, build: str) -> None:
        if self.crashes.pop(build, 0):
            self._save()

    def _save(self) -> None:
        with suppress(OSError), open(self._path, "w") as stored:
            json.dump(self.crashes, stored)
