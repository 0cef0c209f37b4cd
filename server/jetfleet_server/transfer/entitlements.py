"""Decide who may fetch a file.

A device may fetch those of any version ever assigned to it, which may still be serving, and of its upgrades.
"""

import time

from sqlalchemy import bindparam, func, union_all
from sqlmodel import col, select

from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import ENROLLED, Device
from jetfleet_server.store.tables.models import ModelFile
from jetfleet_server.store.tables.rollouts import Rollout, Target
from jetfleet_server.store.tables.transfer import Patch

REMEMBER_S = 30
# An upgrade stands among the versions as its rollout's id, negated.
VERSIONS_OF_DEVICE = (
    select(func.coalesce(Rollout.version_id, -col(Rollout.id)))
    .select_from(Rollout)
    .join(Target, col(Target.rollout_id) == Rollout.id)
    .join(Device)
    .where(Target.device_id == bindparam("key"), ENROLLED, Target.generation > 0)
    # A restored server does not yet know who has been revoked.
    .where(~select(Fleet.id).where(Fleet.held).exists())
)
VERSIONS_WITH_FILE = union_all(
    select(ModelFile.version_id).where(ModelFile.sha256 == bindparam("key")),
    select(-col(Rollout.id)).where(Rollout.file_sha256 == bindparam("key")),
)
FILES_OF_PATCH = select(Patch.target, Patch.source).where(Patch.sha256 == bindparam("key"))


class Entitlements:
    """Answers for one thread. It caches for a while, and asks the database again before it refuses."""

    def __init__(self, database: Database) -> None:
        self._database, self._since = database, time.monotonic()
        self._of_device: dict[str, set[int]] = {}
        self._with_file: dict[str, set[int]] = {}
        self._of_patch: dict[str, list[tuple[str, ...]]] = {}

    def may_fetch(self, device: str, sha256: str) -> bool:
        """Say whether a device may fetch a file. For a patch it must be allowed both the source and the target."""
        if sha256 not in self._of_patch:
            if self.was_assigned(device, sha256):
                return True
            with self._database.engine.connect() as connection:
                if found := connection.execute(FILES_OF_PATCH, {"key": sha256}).all():
                    self._of_patch[sha256] = [tuple(filter(None, files)) for files in found]
        return any(all(self.was_assigned(device, f) for f in files) for files in self._of_patch.get(sha256, ()))

    def was_assigned(self, device: str, sha256: str) -> bool:
        if time.monotonic() - self._since > REMEMBER_S:
            self._of_device, self._with_file, self._of_patch, self._since = {}, {}, {}, time.monotonic()
        for known, key, query in (
            (self._of_device, device, VERSIONS_OF_DEVICE),
            (self._with_file, sha256, VERSIONS_WITH_FILE),
        ):
            if self._in_common(device, sha256):
                return True
            with self._database.engine.connect() as connection:
                if versions := set(connection.scalars(query, {"key": key})):
                    known[key] = versions
        return self._in_common(device, sha256)

    def _in_common(self, device: str, sha256: str) -> bool:
        return not self._of_device.get(device, set()).isdisjoint(self._with_file.get(sha256, ()))
