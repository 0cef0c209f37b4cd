"""Telemetry, results and events: stored exactly once, and listed."""

from datetime import datetime, timezone
from typing import Any

from pydantic import ValidationError
from sqlmodel import Session, col, func, insert, select

from jetfleet_protocol.messages import Record, Records
from jetfleet_protocol.telemetry import TELEMETRY, Telemetry
from jetfleet_server.schemas import RecordFilter, RecordView
from jetfleet_server.store.tables import Device, StoredRecord, Stream, now

KEPT_KINDS = ("result", "event")  # as they come; telemetry is rolled up


def store_records(session: Session, device: Device, batch: Records) -> int:
    """Store what is new, count what is missing or unusable, and return the sequence number to acknowledge."""
    stream = session.get(Stream, (device.id, batch.stream)) or Stream(device_id=device.id, id=batch.stream)
    received, rows, last = now(), [], stream.sequence
    for record in batch.records:
        if record.sequence <= last:
            continue
        last = record.sequence
        # Only a record's age is taken from the device, whose clock may be anywhere.
        age_s = max(0.0, batch.sent_at - record.at)
        at = datetime.fromtimestamp(max(0.0, received.timestamp() - age_s), timezone.utc)
        if record.kind in KEPT_KINDS or (record.kind == TELEMETRY and _take_sample(device, record, at)):
            model = record.body.get("model")
            rows.append(
                {
                    "device_id": device.id,
                    "kind": record.kind,
                    "model": model if isinstance(model, str) else None,
                    "stream": stream.id,
                    "sequence": record.sequence,
                    "at": at,
                    "received_at": received,
                    "body": record.body,
                }
            )
    if dropped := last - stream.sequence - len(rows):
        device.records_dropped, device.dropped_at = min(1 << 62, device.records_dropped + dropped), received
    stream.sequence, stream.heard_at = last, received
    session.add(stream)
    if rows:
        session.connection().execute(insert(StoredRecord), rows)
    return last


def _take_sample(device: Device, record: Record, at: datetime) -> bool:
    try:
        sample = Telemetry.model_validate(record.body)
    except ValidationError:
        return False
    device.telemetry = sample.model_dump(exclude_none=True) | {"time": at.isoformat()}
    device.vitals_json = device.vitals().after(sample, at.timestamp()).model_dump_json()
    return True


def list_records(session: Session, kind: str, wanted: RecordFilter) -> list[RecordView]:
    """Oldest first: the next ones after an id, or else the latest."""
    body: Any = col(StoredRecord.body)
    equal = [(col(StoredRecord.device_id), wanted.device), (col(StoredRecord.model), wanted.model)]
    equal += [(body["job"].as_string(), wanted.job), (body["type"].as_string(), wanted.type)]
    query = select(StoredRecord).where(StoredRecord.kind == kind, *(a == b for a, b in equal if b)).limit(wanted.limit)
    if wanted.since:
        query = query.where(StoredRecord.at >= wanted.since)
    if wanted.label is not None or wanted.min_score is not None:
        each = func.json_each(body, "$.predictions").table_valued("value", "type")
        label, score = (func.json_extract(each.c.value, f"$.{key}") for key in ("label", "score"))
        found = select(each.c.type).where(each.c.type == "object", score >= (wanted.min_score or 0))
        query = query.where((found if wanted.label is None else found.where(label == wanted.label)).exists())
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
