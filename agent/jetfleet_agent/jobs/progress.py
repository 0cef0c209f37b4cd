"""What a job has done of a folder or a video file. It is committed in the same transaction as the results."""

import json
import os
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sqlmodel import col, delete, func, insert, select, update

from jetfleet_agent.state.database import Database
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.tables import ProgressRow

SWEPT_AT_ONCE = 500
MAX_COPIES = 20
MISSES_BEFORE_FORGETTING = 12
CANNOT_STORE = "It waits until its results can be stored: the outbox is full, or the disk cannot be written."


class Waiting(Exception):
    """The job can do nothing for now, and loses nothing by that."""


class Done(NamedTuple):
    name: bytes
    stamp: str
    checksum: int | None = None
    frames: int = 0
    finished: bool = True

    @property
    def identity(self) -> int:
        return zlib.crc32(os.path.basename(self.name) + f" {self.stamp} {self.checksum}".encode())


def stamp_of(stat: os.stat_result) -> str:
    return f"{stat.st_mtime_ns} {stat.st_size}"


class Progress:
    def __init__(self, job: str, database: Database, outbox: Outbox, old_lists: Path) -> None:
        self._old_list = old_lists / f"{job}.json"
        self._job, self._database, self._outbox = job, database, outbox
        self._own = col(ProgressRow.job) == job

    def require_room(self) -> None:
        if self._outbox.full:
            raise Waiting(CANNOT_STORE)

    def record(self, done: Done, result: dict[str, Any] | None = None) -> None:
        self._outbox.hold_progress(self._row(done), result)

    def find(self, names: Collection[bytes]) -> dict[bytes, Done]:
        return {done.name: done for done in self._select("name", names)}

    def copies_of(self, done: Done) -> list[Done]:
        """Find files of the same name, time and content in other subfolders. Migrated rows have no checksum."""
        alike = {done.identity, done._replace(checksum=None).identity}
        found = self._select("identity", alike, MAX_COPIES)
        return [other for other in found if other.stamp == done.stamp]

    def sweep(self, exists: Callable[[bytes], bool]) -> None:
        """Forget files that have been gone for many sweeps. One that is gone for a few may be on an unmounted share."""
        name, after = col(ProgressRow.name), b""
        while True:
            with self._database.transaction() as session:
                page = select(name, ProgressRow.misses).where(self._own, name > after).order_by(name)
                misses = dict(session.exec(page.limit(SWEPT_AT_ONCE)).all())
            if not misses:
                return
            gone, after = {each for each in misses if not exists(each)}, max(misses)
            back = [each for each, count in misses.items() if count and each not in gone]
            with self._database.transaction() as session:
                rows = update(ProgressRow).where(self._own)
                session.exec(rows.where(name.in_(back)).values(misses=0))
                session.exec(rows.where(name.in_(gone)).values(misses=ProgressRow.misses + 1))
                long_gone = col(ProgressRow.misses) >= MISSES_BEFORE_FORGETTING
                session.exec(delete(ProgressRow).where(self._own, name.in_(gone), long_gone))

    def migrate(self) -> None:
        """Take over the list of done files that a state folder of format 1 holds."""
        if not (path := self._old_list).exists():
            return
        rows = []
        with suppress(ValueError, TypeError, AttributeError):
            for modified, size, name in (key.split(" ", 2) for key in json.loads(path.read_bytes())):
                rows.append(self._row(Done(os.fsencode(name), f"{modified} {size}", frames=1)))
        with self._database.transaction() as session:
            self._require_disk()
            if rows:
                session.connection().execute(insert(ProgressRow).prefix_with("OR IGNORE"), rows)
        path.unlink()

    def forget(self) -> None:
        self._outbox.flush()
        with self._database.transaction() as session:
            session.exec(delete(ProgressRow).where(self._own))
        self._old_list.unlink(missing_ok=True)

    def _row(self, done: Done) -> dict[str, Any]:
        return done._asdict() | {"job": self._job, "identity": done.identity, "misses": 0}

    def _select(self, column: str, values: Collection[Any], limit: int | None = None) -> list[Done]:
        # In this order, a flush in between shows a row twice, and never hides it.
        held = [row for row in self._outbox.held_progress(self._job) if row[column] in values]
        columns = [getattr(ProgressRow, field) for field in Done._fields]
        with self._database.transaction() as session:
            self._require_disk()
            # Without the hint, SQLite would rather read all of a job's rows than use the other index.
            query = select(*columns).where(func.likely(self._own), getattr(ProgressRow, column).in_(values))
            stored = session.connection().execute(query.limit(limit)).all()
        return [*map(Done._make, stored), *(Done._make(map(row.get, Done._fields)) for row in held)]

    def _require_disk(self) -> None:
        if self._database.in_memory:
            raise Waiting(CANNOT_STORE)


def forget_other_jobs(database: Database, names: Iterable[str]) -> None:
    with database.transaction() as session:
        session.exec(delete(ProgressRow).where(col(ProgressRow.job).not_in(names)))
