"""The patches that stand in for files."""

import errno
import hashlib
import shutil
from contextlib import nullcontext
from pathlib import Path

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, delete, select

from jetfleet_protocol.manifest import File
from jetfleet_protocol.patches import make_patch
from jetfleet_server.modelfiles.regions import Region, matched, regions_of
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import RESERVED_BYTES, Files
from jetfleet_server.store.tables.models import ModelFile, ModelVersion
from jetfleet_server.store.tables.transfer import Patch

WORTHWHILE_SHARE = 0.97


def add_patch(database: Database, files: Files, target: str, source: str) -> Patch:
    with database.read() as session:
        versions = [_version_with(session, sha256) for sha256 in (target, source) if sha256]
    new, old = _regions(files, versions[0], target), _regions(files, versions[1], source) if source else []
    size, digest = files.path(target).stat().st_size, hashlib.sha256()
    with files.scratch() as scratch:
        if shutil.disk_usage(scratch).free < size + RESERVED_BYTES:
            raise OSError(errno.ENOSPC, "the disk is too full")
        with (
            files.path(target).open("rb") as content,
            files.path(source).open("rb") if source else nullcontext() as earlier,
            (draft := Path(scratch, "patch")).open("wb") as output,
        ):
            for block in make_patch(content, earlier, matched(new, old)):
                digest.update(block)
                output.write(block)
        file = File(name="patch", sha256=digest.hexdigest(), size=draft.stat().st_size)
        if worthwhile := file.size < WORTHWHILE_SHARE * size:
            files.keep(file, draft)
    with database.write() as session:
        sha256 = file.sha256 if worthwhile else None
        return session.merge(Patch(target=target, source=source, sha256=sha256, size=file.size))


def forget_patches(session: Session, which: ColumnElement[bool]) -> set[str]:
    """Delete the rows of patches. Return their files, to be deleted after the commit."""
    digests = session.exec(select(Patch.sha256).where(which)).all()
    session.exec(delete(Patch).where(which))
    return {sha256 for sha256 in digests if sha256}


def _version_with(session: Session, sha256: str) -> ModelVersion:
    query = select(ModelVersion).join(ModelFile).where(ModelFile.sha256 == sha256).order_by(col(ModelVersion.id))
    return session.exec(query.limit(1)).one()


def _regions(files: Files, version: ModelVersion, sha256: str) -> list[Region]:
    manifest, size = version.manifest(), files.path(sha256).stat().st_size
    for graph in (manifest.original, *manifest.variants):
        for index, file in enumerate(graph.files):
            if file.sha256 == sha256:
                return regions_of(files.path(graph.files[0].sha256), file.name if index else None, size)
    return [Region(0, size, "", None)]
