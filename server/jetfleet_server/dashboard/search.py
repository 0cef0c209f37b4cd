"""Choose which devices the overview lists, and in what order."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

from sqlmodel import Session, col, select

from jetfleet_server.devices.rules.selectors import Facts, facts_of, matches, parse
from jetfleet_server.devices.views import device_view
from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.schemas.devices import DeviceView
from jetfleet_server.store.changes import Ids, among
from jetfleet_server.store.database import Database
from jetfleet_server.store.summaries import Entry
from jetfleet_server.store.tables.devices import ENROLLED, ONLINE, Device
from jetfleet_server.store.tables.health import Alert

PAGE_ROWS = 50
SHOW = {"": "All devices", "troubled": "Need attention", "healthy": "Healthy", "online": "Online", "away": "Not online"}
RANKS = {kind: rank for rank, kind in enumerate(KINDS)}


class Listing(NamedTuple):
    devices: Sequence[DeviceView] = ()
    found: int = 0
    at: int = 1
    pages: int = 1


def listing(database: Database, query: str, show: str, at: int) -> Listing:
    """Return one page, the worst first. A search reads the whole fleet once, and after that only what changes."""
    wanted = _matcher(query)

    def load(session: Session, ids: Ids) -> Iterator[Entry]:
        kinds = defaultdict(set)
        loud = select(Alert.device_id, Alert.kind).where(col(Alert.cleared_at).is_(None), ~col(Alert.silenced))
        for device, kind in session.exec(loud.where(among(Alert.device_id, ids))):
            kinds[device].add(kind)
        rows = select(Device.id, Device.labels, Device.platform_facts, ONLINE).where(ENROLLED, among(Device.id, ids))
        for device, labels, platform, online in session.exec(rows):
            own = kinds.get(device, set())
            if _is_shown(show, online, own) and wanted(facts_of(device, labels, platform)):
                yield Entry(device, (min((RANKS[kind] for kind in own), default=len(RANKS)), online))

    with database.summary(("listing", query, show), load) as summary:
        found = len(summary.order)
        at = min(at, pages := max(1, math.ceil(found / PAGE_ROWS)))
        names = [place[-1] for place in summary.order[(at - 1) * PAGE_ROWS : at * PAGE_ROWS]]
    with database.read() as session:
        views = {row.id: device_view(row) for row in session.exec(select(Device).where(col(Device.id).in_(names)))}
    return Listing([views[name] for name in names], found, at, pages)


def _is_shown(show: str, online: bool, alerts: Set[str]) -> bool:
    """`show` is one of SHOW, or a kind of alert."""
    groups = {
        "": True,
        "troubled": bool(alerts),
        "healthy": online and not alerts,
        "online": online,
        "away": not online,
    }
    return groups.get(show, show in alerts)


def _matcher(query: str) -> Callable[[Facts], bool]:
    """The query is a selector, or words from ids, labels and platforms."""
    if re.search(r"[=<>(]", query):
        terms = parse(query)
        return lambda facts: matches(terms, facts)
    words = query.lower().split()
    return lambda facts: all(word in " ".join(facts.values()).lower() for word in words)
