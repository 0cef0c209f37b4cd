"""Telemetry history. Samples are kept for a day, and after that as one row an hour."""

from collections import defaultdict
from datetime import datetime, timedelta, timezone

from sqlmodel import Session, col, delete, select

from jetfleet_protocol.telemetry import TELEMETRY, Telemetry
from jetfleet_server.health.rules.rollups import Figures, Spread, figures_of, merged
from jetfleet_server.schemas.health import History, Point
from jetfleet_server.store.tables.base import Fleet, now
from jetfleet_server.store.tables.health import Hour
from jetfleet_server.store.tables.results import StoredRecord

SAMPLES_KEPT = timedelta(hours=24)
ROLLED_AT_ONCE = 2000
POINTS = 240


def roll_up(session: Session) -> bool:
    """Roll the oldest samples up into hours. Return True if there are more."""
    old = select(StoredRecord).where(StoredRecord.kind == TELEMETRY, StoredRecord.received_at < now() - SAMPLES_KEPT)
    rows = session.exec(old.order_by(col(StoredRecord.received_at)).limit(ROLLED_AT_ONCE)).all()
    hours = defaultdict(list)
    for row in rows:
        start = row.at.replace(minute=0, second=0, microsecond=0)
        hours[row.device_id, start].append(figures_of(Telemetry.model_validate(row.body)))
    with session.no_autoflush:
        for (device, start), parts in hours.items():
            hour = session.get(Hour, (device, start)) or Hour(device_id=device, start=start, figures={})
            figures = merged([_figures(hour), *parts])
            hour.figures = {name: [round(number, 3) for number in spread] for name, spread in figures.items()}
            session.add(hour)
    session.exec(delete(StoredRecord).where(col(StoredRecord.id).in_([row.id for row in rows])))
    return len(rows) == ROLLED_AT_ONCE


def history(session: Session, device: str, hours: float) -> History:
    end = now()
    start, step_s = end - timedelta(hours=hours), hours * 3600 / POINTS
    samples = select(StoredRecord.at, StoredRecord.body).where(
        StoredRecord.device_id == device, StoredRecord.kind == TELEMETRY, StoredRecord.at >= start
    )
    rolled = session.exec(select(Hour).where(Hour.device_id == device, Hour.start >= start))
    timed = [(hour.start + timedelta(minutes=30), _figures(hour)) for hour in rolled]
    timed += [(at, figures_of(Telemetry.model_validate(body))) for at, body in session.exec(samples)]
    buckets = defaultdict(list)
    for at, figures in timed:
        buckets[at.timestamp() // step_s].append((at.timestamp(), figures))
    series = defaultdict(list)
    for _, parts in sorted(buckets.items()):
        at = datetime.fromtimestamp(sum(time for time, _ in parts) / len(parts), timezone.utc)
        for name, spread in merged(figures for _, figures in parts).items():
            mean = round(spread.total / spread.samples, 3)
            series[name].append(Point(time=at, mean=mean, low=spread.low, high=spread.high, weight=spread.samples))
    step_s = max(step_s, session.get_one(Fleet, 1).telemetry_interval_s)
    return History(start=start, end=end, step_s=step_s, hourly_before=end - SAMPLES_KEPT, series=series)


def _figures(hour: Hour) -> Figures:
    return {name: Spread(low, high, total, int(count)) for name, (low, high, total, count) in hour.figures.items()}
