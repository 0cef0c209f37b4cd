"""Model files and engines: a SQLite index over files named by their content.

Each engine has a sidecar file, so the index can be rebuilt from the folders alone.
"""

import hashlib
import itertools
import logging
import os
import shutil
import threading
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError
from sqlmodel import col, delete, select, update

from jetfleet_agent.rules.engines import Engine
from jetfleet_agent.rules.eviction import Item, evictions
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.tables import EngineRow, FileRow
from jetfleet_protocol.manifest import File
from jetfleet_protocol.status import CachedEngine, CacheStatus
from jetfleet_protocol.storage import BLOCK_BYTES, move_durably, sha256_of, write_atomically

log = logging.getLogger(__name__)

RESERVED_BYTES = 64 << 20  # so that the agent can still record and report
SHOWN = {"precision", "size", "built_at", "fingerprint"}
MOST_HASHED_BYTES = 1 << 20
SHOWN_ENGINES = 12


class Cache:
    def __init__(self, layout: Layout, database: Database) -> None:
        self._layout, self._database = layout, database
        self._lock = threading.RLock()
        self._contents: tuple[frozenset[str], tuple[Engine, ...]] | None = None
        self._file_bytes = 0
        self.repair()
        self._uses = itertools.count(1 + max((item.used for item in self._items()), default=0))

    def contents(self) -> tuple[frozenset[str], tuple[Engine, ...]]:
        """The digests of the files that are held, and the engines."""
        with self._lock:
            if self._failures != self._database.failures:
                self.repair()
            if self._contents is None:
                with self._database.transaction() as session:
                    self._file_bytes = sum(session.exec(select(FileRow.size)))
                    self._contents = (
                        frozenset(session.exec(select(FileRow.sha256))),
                        tuple(map(Engine.model_validate_json, session.exec(select(EngineRow.record)))),
                    )
            return self._contents

    def status(self, active: Set[str], limit_bytes: int) -> CacheStatus:
        with self._lock:
            (files, engines), file_bytes = self.contents(), self._file_bytes
        latest = sorted(engines, key=lambda engine: (engine.build in active, engine.built_at), reverse=True)
        shown = tuple(
            CachedEngine(model=engine.built_for, active=engine.build in active, **engine.model_dump(include=SHOWN))
            for engine in latest[:SHOWN_ENGINES]
        )
        size = file_bytes + sum(engine.size for engine in engines)
        return CacheStatus(size=size, limit=limit_bytes, files=len(files), engines=shown)

    def path(self, file: File) -> Path:
        return self._layout.files / file.sha256

    def partial_path(self, file: File) -> Path:
        return self._layout.files / f"{file.sha256}.part"

    def patch_path(self, file: File, patch: File) -> Path:
        return self._layout.files / f"{file.sha256}.{patch.sha256}.part"

    def drop_patches(self, file: File, but: Path | None = None) -> None:
        for path in set(self._layout.files.glob(f"{file.sha256}.*.part")) - {but}:
            path.unlink(missing_ok=True)

    def verified_path(self, file: File) -> Path:
        """Return a file's path once its digest is checked.

        A damaged file is removed, so that it is downloaded again.
        """
        if not self.path(file).exists() or sha256_of(self.path(file)) != file.sha256:
            self.remove([file.sha256])
            raise Failed("damaged_file", f"The kept copy of {file.name} is damaged.")
        return self.path(file)

    def drop_from_page_cache(self) -> None:
        """Give back the memory that caches our files. A Jetson's GPU cannot always reclaim it by itself."""
        for path in (*self._layout.files.glob("*"), *self._layout.plans.glob("*/*")):
            with suppress(OSError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def has_space(self, size: int) -> bool:
        return shutil.disk_usage(self._layout.root).free >= size + RESERVED_BYTES

    def require_space(self, size: int) -> None:
        free = shutil.disk_usage(self._layout.root).free
        if not os.access(self._layout.work, os.W_OK):
            raise Failed("storage", "The state folder is read-only.")
        if free < size + RESERVED_BYTES:
            raise Failed("storage", f"{(size + RESERVED_BYTES) >> 20} MiB are needed, and {free >> 20} MiB are free.")

    def add_file(self, file: File) -> None:
        """Admit a finished download."""
        if sha256_of(self.partial_path(file)) != file.sha256:
            self.partial_path(file).unlink()
            raise Failed("download", f"{file.name} does not match its signed digest, and was thrown away.")
        with self._lock:
            move_durably(self.partial_path(file), self.path(file))
            self._store(FileRow(sha256=file.sha256, size=file.size, used=next(self._uses)))
        self.drop_patches(file)

    def add_engine(self, engine: Engine, folder: Path) -> None:
        plan = self._layout.plans / engine.plan
        with self._lock:
            if not plan.exists() or plan_digest(plan)[0] != engine.plan:
                shutil.rmtree(plan, ignore_errors=True)
                move_durably(folder, plan)
            self.save_engine(engine)

    def save_engine(self, engine: Engine) -> None:
        record = engine.model_dump_json()
        with self._lock:
            write_atomically(self._layout.engines / f"{engine.build}.json", record.encode())
            self._store(EngineRow(build=engine.build, record=record, used=next(self._uses)))

    def touch(self, ids: Iterable[str]) -> None:
        ids = list(ids)
        with self._lock, self._database.transaction() as session:
            used = next(self._uses)
            session.exec(update(FileRow).where(col(FileRow.sha256).in_(ids)).values(used=used))
            session.exec(update(EngineRow).where(col(EngineRow.build).in_(ids)).values(used=used))

    def remove(self, ids: Iterable[str]) -> None:
        with self._lock:
            for name in ids:
                (self._layout.files / name).unlink(missing_ok=True)
                (self._layout.engines / f"{name}.json").unlink(missing_ok=True)
            self.repair()

    def trim(self, kept: Set[str], limit_bytes: float) -> None:
        with self._lock, suppress(OSError):  # a read-only disk is reported elsewhere
            for partial in self._layout.files.glob("*.part"):
                if partial.name.partition(".")[0] not in kept:
                    partial.unlink()
            if chosen := evictions(self._items(), kept, limit_bytes):
                log.info("Evicting %d files and engines from the cache", len(chosen))
                self.remove(chosen)

    def repair(self) -> None:
        """Make the index agree with the folders, and drop what a power cut or a person left half there."""
        with self._lock, self._database.transaction() as session:
            self._contents, self._failures = None, self._database.failures
            files = {path.name: path.stat().st_size for path in self._layout.files.glob("[0-9a-f]" * 64)}
            for sha256, size in session.exec(select(FileRow.sha256, FileRow.size)):
                if sha256 in files and not self._is_intact(sha256, size, files[sha256]):  # it is downloaded again
                    del files[sha256]
                    with suppress(OSError):
                        (self._layout.files / sha256).unlink()
            engines = {engine.build: engine for engine in self._whole_engines()}
            session.exec(delete(FileRow).where(col(FileRow.sha256).not_in(files)))
            session.exec(delete(EngineRow).where(col(EngineRow.build).not_in(engines)))
            for sha256 in files.keys() - set(session.exec(select(FileRow.sha256))):
                session.add(FileRow(sha256=sha256, size=files[sha256], used=0))
            for build in engines.keys() - set(session.exec(select(EngineRow.build))):
                session.add(EngineRow(build=build, record=engines[build].model_dump_json(), used=0))
            for plan in self._layout.plans.iterdir():
                if all(engine.plan != plan.name for engine in engines.values()):
                    shutil.rmtree(plan, ignore_errors=True)

    def _is_intact(self, sha256: str, size: int, found_size: int) -> bool:
        """Large files are hashed when they are used. Labels are small, and the serving process reads them unchecked."""
        return size == found_size and (size > MOST_HASHED_BYTES or sha256_of(self._layout.files / sha256) == sha256)

    def _whole_engines(self) -> Iterable[Engine]:
        for sidecar in list(self._layout.engines.iterdir()):
            try:
                engine = Engine.model_validate_json(sidecar.read_bytes())
                size = sum(part.stat().st_size for part in (self._layout.plans / engine.plan).iterdir())
                if size == engine.size and sidecar.name == f"{engine.build}.json":
                    yield engine
                    continue
            except (FileNotFoundError, NotADirectoryError, ValidationError):
                pass
            log.warning("Engine %s is incomplete, and is dropped from the cache", sidecar.stem)
            with suppress(OSError):
                sidecar.unlink()

    def _items(self) -> list[Item]:
        with self._database.transaction() as session:
            return [Item(row.used, row.sha256, row.size) for row in session.exec(select(FileRow))] + [
                Item(row.used, row.build, Engine.model_validate_json(row.record).size)
                for row in session.exec(select(EngineRow))
            ]

    def _store(self, row: FileRow | EngineRow) -> None:
        self._contents = None
        with self._database.transaction() as session:
            session.merge(row)


def plan_digest(folder: Path) -> tuple[str, int]:
    """SHA-256 and size of a plan. A CPU plan can have a second file, for its weights."""
    digest, size = hashlib.sha256(), 0
    for part in sorted(folder.iterdir()):
        with part.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
                size += len(block)
    return digest.hexdigest(), size
