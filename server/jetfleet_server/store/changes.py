"""Note which devices each transaction changes, so that work over the fleet can be limited to those."""

import threading
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from enum import IntEnum
from typing import Any
from weakref import WeakSet

from sqlalchemy import ColumnElement, event, true
from sqlmodel import Session, col

from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.health import Alert
from jetfleet_server.store.tables.rollouts import Assignment, Pin, Rollout, Target

Ids = Set[str] | None  # None is every device
EVERY_DEVICE = "*"
A_ROLLOUT = ""  # stands among the ids when a rollout's own row has changed
MOST_LISTED = 2000


class Detail(IntEnum):
    """How small a change is. A follower gets the changes of its own level, and the larger ones."""

    STATE = 0  # presence, report, labels, assignments, alerts
    TELEMETRY = 1
    TRAFFIC = 2  # any record


class NotingSession(Session):
    """Notes the changes that are made through the ORM. A bulk statement must call `note_changed` itself."""


@event.listens_for(NotingSession, "before_flush")
def _note_flushed(session: Session, *_: object) -> None:
    ids = set()
    for row in (*session.new, *session.dirty, *session.deleted):
        if isinstance(row, Device):
            ids.add(row.id)
        elif isinstance(row, Target | Assignment | Pin | Alert):
            ids.add(row.device_id)
        elif isinstance(row, Rollout) and session.is_modified(row):
            ids.add(A_ROLLOUT)
    note_changed(session, ids)


def note_changed(session: Session, ids: Iterable[str], detail: Detail = Detail.STATE) -> None:
    session.info.setdefault(detail, set()).update(ids)


def with_uncommitted(session: Session, ids: Ids) -> Ids:
    """Add the devices whose state this transaction has changed so far."""
    session.flush()
    return united(ids, session.info.get(Detail.STATE, set()))


def united(ids: Ids, more: Ids) -> Ids:
    return None if ids is None or more is None or EVERY_DEVICE in more else ids | more


def among(column: Any, ids: Ids) -> ColumnElement[bool]:
    """Limit a query to these devices. Past MOST_LISTED it is left whole, so the caller may get others too."""
    return true() if ids is None or len(ids) > MOST_LISTED else col(column).in_(ids)


class Follower:
    """The devices that have changed since one reader last looked. At first that is all of them."""

    def __init__(self, detail: Detail, sees_every_writer: bool) -> None:
        self.detail, self._sees_every_writer = detail, sees_every_writer
        self._ids, self._lock = {EVERY_DEVICE}, threading.Lock()

    def add(self, ids: Iterable[str]) -> None:
        with self._lock:
            self._ids.update(ids)

    def take(self) -> Ids:
        """Call it before reading the database. A change that is committed in between then comes again next time."""
        with self._lock:
            ids, self._ids = self._ids, set()
        return ids if self._sees_every_writer and EVERY_DEVICE not in ids else None

    @contextmanager
    def taking(self) -> Iterator[Ids]:
        """Take the changes. If the block fails, the next call gives every device."""
        try:
            yield self.take()
        except BaseException:
            self.add([EVERY_DEVICE])
            raise


class Changes:
    """Hands committed changes to followers. Other replicas' writes are not seen, so there all devices always count."""

    def __init__(self, sees_every_writer: bool) -> None:
        self._sees_every_writer, self._lock = sees_every_writer, threading.Lock()
        self._followers: WeakSet[Follower] = WeakSet()

    def follow(self, detail: Detail = Detail.STATE) -> Follower:
        with self._lock:
            self._followers.add(follower := Follower(detail, self._sees_every_writer))
        return follower

    def publish(self, session: Session) -> None:
        with self._lock:
            followers = list(self._followers)
        for detail in (detail for detail in Detail if session.info.get(detail)):
            for follower in (follower for follower in followers if follower.detail >= detail):
                follower.add(session.info[detail])
