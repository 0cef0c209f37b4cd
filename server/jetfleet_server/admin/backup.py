"""Back a running server up into one file, and restore a server from such a file."""

import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy.exc import DatabaseError
from sqlmodel import select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import BLOCK_BYTES, move_durably, sha256_of
from jetfleet_server.admin.recovery import hold
from jetfleet_server.core.config import load_config
from jetfleet_server.core.home import Home
from jetfleet_server.models.scores import set_files
from jetfleet_server.store.copying import copy_rows
from jetfleet_server.store.database import Database
from jetfleet_server.store.opening import open_database, open_files
from jetfleet_server.store.tables.models import ModelFile, ModelVersion
from jetfleet_server.store.tables.rollouts import AgentRelease

CONTENTS = "contents.json"  # last, so that a backup that was cut short lacks it
MEMBER = re.compile(r"server\.(db|toml)|ca\.crt|files/[0-9a-f]{64}|(keys|readers)/\w[\w.-]*")
MAX_CONTENTS_BYTES = 64 << 20


def back_up(home: Home, destination: Path) -> int:
    """Write a backup, and return its size. The file appears only when it is whole, and only its owner can read it."""
    config = load_config(home)
    if destination.exists():
        raise JetfleetError(f"{destination} exists.", "Name a new file, as in fleet-backup.tar.")
    if not destination.parent.is_dir():
        raise JetfleetError(f"There is no folder {destination.parent}.", "Create it, or name another.")
    if not os.access(destination.parent, os.W_OK):
        raise JetfleetError(f"Cannot write in {destination.parent}.", "Name a file in another folder.")
    with _scratch(destination.parent, ".jetfleet-backup-") as scratch:
        snapshot, draft = Path(scratch, "server.db"), Path(scratch, "backup")
        with closing(open_database(home, config)) as database:
            digests, files = _snapshot(database, snapshot), open_files(home, config)
        members = {"server.db": snapshot} | {f"files/{sha256}": files.path(sha256) for sha256 in digests}
        small = (home.config, home.ca, *home.keys.glob("[!.]*"), *home.readers.glob("[!.]*"))
        members |= {name: path for path in small if MEMBER.fullmatch(name := str(path.relative_to(home.root)))}
        draft.touch(0o600)
        with tarfile.open(draft, "w", dereference=True) as archive:
            contents = json.dumps({name: _add(archive, name, path) for name, path in members.items()}).encode()
            entry = tarfile.TarInfo(CONTENTS)
            entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))
        move_durably(draft, destination)
    return destination.stat().st_size


def restore(source: Path, home: Home) -> None:
    """Restore into an empty folder.

    The settings come last, so a restore that was cut short is not taken for a server.
    """
    if home.root.exists() and any(
        not path.name.startswith((".restoring", "lost+found")) for path in home.root.iterdir()
    ):
        raise JetfleetError(
            f"{home.root} is not empty.", "Stop the server and move that folder aside, or give another --dir."
        )
    home.root.mkdir(0o700, parents=True, exist_ok=True)
    with _scratch(home.root, ".restoring") as scratch:
        (draft := Home(Path(scratch))).create()
        _unpack(source, draft.root)
        with closing(Database(draft.database)) as database, database.write() as session:
            hold(session)
        for path in sorted(draft.root.iterdir(), key=lambda path: path == draft.config):
            move_durably(path, home.root / path.name)


@contextmanager
def _scratch(parent: Path, prefix: str) -> Iterator[str]:
    """Make a temporary folder, and remove those that a killed run has left. They hold the fleet's keys."""
    for old in parent.glob(f"{prefix}*"):
        with suppress(OSError), _locked(old):
            shutil.rmtree(old)
    with tempfile.TemporaryDirectory(dir=parent, prefix=prefix) as scratch, _locked(Path(scratch)):
        yield scratch


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _snapshot(database: Database, copy: Path) -> set[str]:
    """Copy the database into an SQLite file. Return the digests of the model files that the copy names."""
    try:
        with closing(Database(copy)) as target:
            copy_rows(database, target)
            with target.read() as session:
                of_versions = select(ModelFile.sha256).join(ModelVersion).where(ModelVersion.has_files)
                return {*session.exec(of_versions), *set_files(session), *session.exec(select(AgentRelease.sha256))}
    except DatabaseError as error:
        raise JetfleetError(f"Cannot copy the database: {error.orig}.", "Check the space at both ends.") from None


def _add(archive: tarfile.TarFile, name: str, path: Path) -> str:
    try:
        digest = sha256_of(path)
        archive.add(path, name)
    except FileNotFoundError:
        raise JetfleetError(
            f"{path} is missing.", "If a prune was running, try again; else push that version again."
        ) from None
    if name.startswith("files/") and digest != path.name:
        raise JetfleetError(f"{path} is damaged.", "Delete it, and push its version again.")
    return digest


def _unpack(source: Path, folder: Path) -> None:
    found, contents = {}, None
    try:
        with tarfile.open(source) as archive:
            for entry in archive:
                if not (file := archive.extractfile(entry) if entry.isfile() else None):
                    continue
                if entry.name == CONTENTS:
                    contents = json.loads(file.read(MAX_CONTENTS_BYTES))
                elif MEMBER.fullmatch(entry.name):
                    if shutil.disk_usage(folder).free < entry.size:
                        raise JetfleetError(
                            f"The disk of {folder.parent} is too small for {source}.", "Free some space."
                        )
                    digest = hashlib.sha256()
                    with open(os.open(folder / entry.name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as copy:
                        while block := file.read(BLOCK_BYTES):
                            digest.update(block)
                            copy.write(block)
                    found[entry.name] = digest.hexdigest()
    except (tarfile.TarError, EOFError, ValueError):
        contents = None
    if contents != found or not {"server.db", "server.toml"} <= found.keys():
        raise JetfleetError(
            f"{source} is damaged, cut short, or not from `jetfleet server backup`.", "Use another backup."
        )
