"""How one model does in service, over the devices that serve it."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlmodel import Session, select

from jetfleet_server.schemas.vitals import Track, Vitals
from jetfleet_server.store.changes import Detail, Ids, among
from jetfleet_server.store.database import Database
from jetfleet_server.store.summaries import Entry
from jetfleet_server.store.tables.devices import ENROLLED, ONLINE, Device

SHOWN_DEVICES = 50


class Use(NamedTuple):
    """Requests and errors are those of each online device's last three samples."""

    version: int
    place: str  # a device's id, or a platform's fingerprint
    devices: int
    online: int
    requests: int
    errors: int
    latency_ms: float | None  # the median over devices

    @property
    def error_rate(self) -> str:
        return f"{self.errors / self.requests:.1%}" if self.requests else ""


class ModelUse(NamedTuple):
    total: Use
    by_platform: list[Use]
    devices: list[Use]  # the first few, those with the most errors first


def model_use(database: Database, model: str, version: int | None = None) -> ModelUse:
    def load(session: Session, ids: Ids) -> Iterator[Entry]:
        columns: Any = (Device.id, Device.serving, Device.fingerprint, Device.vitals_json, ONLINE)
        for name, serving, platform, vitals, online in session.exec(
            select(*columns).where(ENROLLED, among(Device.id, ids))
        ):
            if model in serving:
                track = (online and Vitals.model_validate_json(vitals).tracks.get(model)) or Track(engine="")
                requests, errors = (sum(sample[part] for sample in track.recent) for part in (0, 1))
                use = Use(
                    serving[model], name, 1, int(online), requests, errors, track.latest_ms or track.usual_ms or None
                )
                yield Entry(name, (-errors, not online), value=(platform or "", use))

    with database.summary(("use", model), load, Detail.TELEMETRY) as summary:
        found = [summary.entries[place[-1]].value for place in summary.order]
    found, groups = [each for each in found if version in (None, each[1].version)], defaultdict(list)
    for platform, use in found:
        groups[use.version, platform].append(use)
    return ModelUse(
        total=_summed(version or 0, "", [use for _, use in found]),
        by_platform=[_summed(*key, groups[key]) for key in sorted(groups, reverse=True)],
        devices=[use for _, use in found[:SHOWN_DEVICES]],
    )


def _summed(version: int, place: str, uses: list[Use]) -> Use:
    online, requests, errors = (sum(getattr(use, name) for use in uses) for name in ("online", "requests", "errors"))
    times = [use.latency_ms for use in uses if use.latency_ms]
    return Use(version, place, len(uses), online, requests, errors, statistics.median(times) if times else None)
