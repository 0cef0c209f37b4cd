"""Keep the state folder as it is before an upgrade, for the old release to go on from if the new one migrates it."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from jetfleet_agent.state import copying
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.migrations import NewerDatabase, schema_version
from jetfleet_protocol.storage import move_durably


def keep(layout: Layout) -> None:
    """All files but the database are only ever replaced whole, so a hard link keeps each at no cost."""
    drop(layout)
    draft = _draft(layout)
    draft.mkdir(0o700)
    folders = (layout.identity, layout.engines, layout.plans, layout.files)
    for path in (*layout.root.glob("*.json"), *layout.root.glob("*.signed"), *_files(*folders)):
        if path.suffix != ".part":
            (link := draft / path.relative_to(layout.root)).parent.mkdir(0o700, parents=True, exist_ok=True)
            os.link(path, link)
    with closing(sqlite3.connect(layout.database)) as source, closing(_private(draft / layout.database.name)) as copy:
        source.execute("PRAGMA locking_mode=EXCLUSIVE")
        source.backup(copy)
    os.sync()
    move_durably(draft, layout.before_upgrade)


def restore(layout: Layout) -> None:
    """Put back what was kept. It can be repeated after a power cut, and does nothing once it has finished."""
    kept = layout.before_upgrade
    for path in _files(kept):
        if (target := layout.root / path.relative_to(kept)) == layout.database:
            _restore_database(path, target)
        elif not (path.name.startswith(layout.database.name) or (target.exists() and target.samefile(path))):
            target.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.replace(target)
    os.sync()
    drop(layout)


def drop(layout: Layout) -> None:
    shutil.rmtree(_draft(layout), ignore_errors=True)
    if layout.before_upgrade.exists():
        move_durably(layout.before_upgrade, _draft(layout))
        shutil.rmtree(_draft(layout))


def _restore_database(kept: Path, path: Path) -> None:
    """Replace the database only if it was migrated, and take along the records that can still be read from it."""
    with closing(sqlite3.connect(path)) as present:
        try:
            schema_version(present)
        except NewerDatabase:
            with closing(sqlite3.connect(kept)) as older, suppress(sqlite3.DatabaseError), older:
                copying.salvage(present, older)
        except sqlite3.DatabaseError:
            pass
        else:
            return
    for part in path.parent.glob(f"{path.name}-*"):
        part.unlink()
    move_durably(kept, path)


def _private(path: Path) -> sqlite3.Connection:
    path.touch(0o600)
    return sqlite3.connect(path)


def _draft(layout: Layout) -> Path:
    return layout.before_upgrade.with_suffix(".part")


def _files(*folders: Path) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]
