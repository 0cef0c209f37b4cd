"""List the results and events that devices have sent."""

from typing import Any

from sqlalchemy import String, cast
from sqlalchemy.dialects import postgresql
from sqlmodel import Session, col, func, select

from jetfleet_server.devices.storage import get_device, select_ids
from jetfleet_server.devices.views import device_detail
from jetfleet_server.models.storage import find_version
from jetfleet_server.results.settings import StoredSettings
from jetfleet_server.results.writer import RECORDS
from jetfleet_server.schemas.devices import DeviceDetail
from jetfleet_server.schemas.results import RecordFilter, RecordView
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.results import StoredRecord

RECENT_EVENTS = 20


def list_results(database: Database, wanted: RecordFilter) -> tuple[list[RecordView], int]:
    """List results, and return the id up to which they were searched. None can appear below that later."""
    settled = database.settled_up_to(RECORDS.c.id)
    with database.read() as session:
        if wanted.device:
            get_device(session, wanted.device, even_revoked=True)
        if wanted.model:
            find_version(session, wanted.model)
        last = settled if settled is not None else session.exec(select(func.max(StoredRecord.id))).one() or 0
        found = list_records(session, "result", wanted, last)
    is_cut = wanted.after is not None and len(found) == wanted.limit
    return found, found[-1].id if is_cut else max(last, wanted.after or 0)


def whole_device(session: Session, device: Device) -> DeviceDetail:
    """Show a device with its latest events and the settings in force."""
    events = list_records(session, "event", RecordFilter(device=device.id, limit=RECENT_EVENTS))
    return device_detail(session, device, events, StoredSettings(session).views_on(device))


def list_records(session: Session, kind: str, wanted: RecordFilter, up_to: int | None = None) -> list[RecordView]:
    """List records oldest first: the next ones after an id, or else the latest."""
    body: Any = col(StoredRecord.body)
    equal = [(col(StoredRecord.device_id), wanted.device), (col(StoredRecord.model), wanted.model)]
    equal += [(body["job"].as_string(), wanted.job), (body["type"].as_string(), wanted.type)]
    query = select(StoredRecord).where(StoredRecord.kind == kind, *(a == b for a, b in equal if b)).limit(wanted.limit)
    if wanted.since:
        query = query.where(StoredRecord.at >= wanted.since)
    if wanted.until:
        query = query.where(StoredRecord.at <= wanted.until)
    if wanted.select:
        query = query.where(col(StoredRecord.device_id).in_(select_ids(session, wanted.select, even_revoked=True)))
    if wanted.version:
        query = query.where(cast(body["version"].as_string(), String) == str(wanted.version))
    if wanted.before is not None:
        query = query.where(StoredRecord.id < wanted.before)
    if up_to is not None:
        query = query.where(StoredRecord.id <= up_to)
    if wanted.label is not None or wanted.min_score is not None:
        query = query.where(_predicts(session, wanted.label, wanted.min_score or 0))
    if wanted.after is None:
        rows = session.exec(query.order_by(col(StoredRecord.id).desc())).all()[::-1]
    else:
        rows = session.exec(query.where(StoredRecord.id > wanted.after).order_by(col(StoredRecord.id))).all()
    return [
        RecordView.model_validate(
            row.body
            | {"id": row.id, "device": row.device_id, "stream": row.stream, "sequence": row.sequence, "time": row.at}
        )
        for row in rows
    ]


def _predicts(session: Session, label: str | None, min_score: float) -> Any:
    """Make the SQL condition for a label and score. Whatever a device has sent must not fail the query."""
    body: Any = col(StoredRecord.body)
    if session.get_bind().dialect.name == "sqlite":
        each = func.json_each(body, "$.predictions").table_valued("value", "type")
        named, score = (func.json_extract(each.c.value, f"$.{key}") for key in ("label", "score"))
        found = select(each.c.type).where(each.c.type == "object", score >= min_score)
        return (found if label is None else found.where(named == label)).exists()
    path = "$.predictions[*] ? (@.score >= $score" + " && @.label == $label" * (label is not None) + ")"
    variables = cast({"score": min_score, "label": label}, postgresql.JSONB)
    return func.jsonb_path_exists(cast(body, postgresql.JSONB), cast(path, postgresql.JSONPATH), variables)
