"""The timing cache that the devices of one platform share for a model."""

from sqlmodel import Session, func, select

from jetfleet_server.core.errors import Conflict, Forbidden
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.rollouts import Assignment
from jetfleet_server.store.tables.transfer import TimingCache

MAX_FROM_ONE_DEVICE = 32


def require_assigned(session: Session, device: Device, model: str) -> None:
    if not session.get(Assignment, (device.id, model)):
        raise Forbidden(f"{model} is not assigned to {device.id}.", "Build without a timing cache.")


def shared_digest(session: Session, fingerprint: str, model: str) -> str:
    query = select(TimingCache.sha256).where(TimingCache.fingerprint == fingerprint, TimingCache.model == model)
    return session.exec(query).first() or ""


def share(database: Database, device: Device, cache: TimingCache, replaces: str) -> None:
    """Store a device's timing cache. Of several that built from the same cache, the first to send wins."""
    with database.write() as session:
        require_assigned(session, device, cache.model)
        present = shared_digest(session, cache.fingerprint, cache.model)
        if cache.fingerprint != device.fingerprint or replaces != present:
            raise Conflict(
                "That is for another platform, or another device was first.", "Keep using the local timing cache."
            )
        if session.exec(select(func.count()).where(TimingCache.device_id == device.id)).one() >= MAX_FROM_ONE_DEVICE:
            raise Conflict(
                f"A device may share {MAX_FROM_ONE_DEVICE} timing caches.", "Keep using the local timing cache."
            )
        session.merge(cache)
