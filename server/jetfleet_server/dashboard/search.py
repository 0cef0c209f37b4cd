"""Which devices the overview lists, and in what order."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, case, true
from sqlmodel import Session, col, func, select

from jetfleet_server.devices.rules.selectors import Facts, facts_of, matches, parse
from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.store.tables.devices import ENROLLED, ONLINE, Device
from jetfleet_server.store.tables.health import Alert

PAGE_ROWS = 50
SHOW = {"": "All devices", "troubled": "Need attention", "healthy": "Healthy", "online": "Online", "away": "Not online"}

_LOUD = col(Alert.cleared_at).is_(None) & ~col(Alert.silenced)
_RANK = case({kind: rank for rank, kind in enumerate(KINDS)}, value=col(Alert.kind))
_WORST = select(Alert.device_id, func.min(_RANK).label("rank")).where(_LOUD).group_by(col(Alert.device_id)).subquery()


class Listing(NamedTuple):
    devices: Sequence[Device] = ()
    found: int = 0
    at: int = 1
    pages: int = 1


def listing(session: Session, query: str, show: str, at: int) -> Listing:
    """Return one page, the worst first.

    The database does the ranking, since a busy server waits for the GIL after each row.
    """
    ranked = (
        select(Device.id, Device.labels, Device.platform_facts)
        .outerjoin(_WORST, _WORST.c.device_id == Device.id)
        .where(ENROLLED, _shown(show))
        .order_by(_WORST.c.rank.nulls_last(), ONLINE, col(Device.id))
    )
    ids = ranked.with_only_columns(col(Device.id))
    if query:
        wanted = _matcher(query)
        matching = [row[0] for row in session.exec(ranked) if wanted(facts_of(*row))]
        found = len(matching)
    else:
        found = session.exec(select(func.count()).select_from(ids.order_by(None).subquery())).one()
    pages = max(1, math.ceil(found / PAGE_ROWS))
    start = (min(at, pages) - 1) * PAGE_ROWS
    names = matching[start : start + PAGE_ROWS] if query else session.scalars(ids.offset(start).limit(PAGE_ROWS)).all()
    by_name = {device.id: device for device in session.exec(select(Device).where(col(Device.id).in_(names)))}
    return Listing([by_name[name] for name in names], found, min(at, pages), pages)


def _shown(show: str) -> ColumnElement[bool]:
    """`show` is one of SHOW, or a kind of alert."""
    troubled = _WORST.c.device_id.is_not(None)
    groups = {"": true(), "troubled": troubled, "healthy": ONLINE & ~troubled, "online": ONLINE, "away": ~ONLINE}
    return groups.get(show, col(Device.id).in_(select(Alert.device_id).where(_LOUD, Alert.kind == show)))


def _matcher(query: str) -> Callable[[Facts], bool]:
    """The query is a selector, or words from ids, labels and platforms."""
    if re.search(r"[=<>(]", query):
        terms = parse(query)
        return lambda facts: matches(terms, facts)
    words = query.lower().split()
    return lambda facts: all(word in " ".join(facts.values()).lower() for word in words)
