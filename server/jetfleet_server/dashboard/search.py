"""Choose which devices the overview lists, and in what order."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

from sqlmodel import Session, col, select

from jetfleet_protocol.messages import Report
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
    groups: Sequence[tuple[str, Counter[str]]] = ()  # by a label's value: all, online and troubled
    selector: str = ""  # that matches the same devices, if there is one


class _Row(NamedTuple):
    facts: Facts
    online: bool
    alerts: Set[str]  # the kinds that are not silenced
    text: str  # what the list shows of it, in lower case


def listing(database: Database, query: str, show: str, at: int, by: str = "") -> Listing:
    """Return one page, the worst first. The fleet is read once, and after that only what changes."""
    with database.summary("listing", _load) as summary:
        rows = [summary.entries[place[-1]].value for place in summary.order]
    words, rows = query.lower().split(), [row for row in rows if _is_shown(show, row.online, row.alerts)]
    found, selector = [row for row in rows if all(word in row.text for word in words)], ""
    if re.search(r"[=<>]|in\s*\(", query):
        terms = parse(query)
        found, selector = [row for row in rows if matches(terms, row.facts)], query.strip() * (not show)
    groups = defaultdict[str, Counter[str]](Counter)
    for row in found if by else ():
        groups[row.facts.get(by, "")].update(all=1, online=row.online, troubled=bool(row.alerts))
    at = min(at, pages := max(1, math.ceil(len(found) / PAGE_ROWS)))
    names = [row.facts["id"] for row in found[(at - 1) * PAGE_ROWS : at * PAGE_ROWS]]
    with database.read() as session:
        views = {row.id: device_view(row) for row in session.exec(select(Device).where(col(Device.id).in_(names)))}
    in_order = sorted(groups.items(), key=lambda group: (not group[0], group[0]))
    return Listing([views[name] for name in names], len(found), at, pages, in_order, selector)


def _load(session: Session, ids: Ids) -> Iterator[Entry]:
    kinds, said = defaultdict[str, set[str]](set), defaultdict[str, list[str]](list)
    firing = select(Alert.device_id, Alert.kind, Alert.message, Alert.silenced).where(col(Alert.cleared_at).is_(None))
    for name, kind, message, silenced in session.exec(firing.where(among(Alert.device_id, ids))):
        said[name] += [KINDS[kind].title, message]
        kinds[name].update([kind] * (not silenced))
    columns: Any = (Device.id, Device.labels, Device.platform_facts, Device.report_json, ONLINE)
    for name, labels, platform, report, online in session.exec(select(*columns).where(ENROLLED, among(Device.id, ids))):
        text = [name, "online" if online else "offline", *map("=".join, labels.items()), *said[name]]
        text += [*platform.values(), *_reported_words(report)]
        row = _Row(facts_of(name, labels, platform), online, kinds[name], " ".join(text).lower())
        yield Entry(name, (min((RANKS[kind] for kind in kinds[name]), default=len(RANKS)), online), value=row)


def _reported_words(report_json: str | None) -> Iterator[str]:
    if report_json:
        report = Report.model_validate_json(report_json)
        yield f"{report.platform or ''}, agent {report.agent_version}"
        for name, status in report.models.items():
            yield f"{name}:{status.version} {status.state} {status.update.state if status.update else ''}"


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
