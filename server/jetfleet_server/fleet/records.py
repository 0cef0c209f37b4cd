"""Telemetry, results and events: stored exactly once, listed, and expired."""

from datetime import datetime, timedelta, timezone
from typing import Any

from sqlmodel import Session, col, delete, func, insert, select

from jetfleet_protocol.messages import DROPPED, Records
from jetfleet_server.schemas import RecordFilter, RecordView
from jetfleet_server.store.tables import Device, StoredRecord, Stream, now

EXPIRED_AT_ONCE = 20_000


def store_records(session: Session, device: Device, batch: Records) -> int:
    """Store what is new, and return the sequence number to acknowledge."""
    stream = session.get(Stream, (device.id, batch.stream)) or Stream(device_id=device.id, id=batch.stream)
    received, rows = now(), []
    for record in batch.records:
        if record.sequence <= stream.sequence:
            continue
        stream.dropped += record.sequence - stream.sequence - (record.kind != DROPPED)
        stream.sequence = record.sequence
        if record.kind == DROPPED:
            continue
        # Only a record's age is taken from the device, whose clock may be anywhere.
        age_s = max(0.0, batch.sent_at - record.at)
        at = datetime.fromtimestamp(max(0.0, received.timestamp() - age_s), timezone.utc)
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
        if record.kind == "telemetry":
            device.telemetry = record.body | {"time": at.isoformat()}
    session.add(stream)
    if rows:
        session.connection().execute(insert(StoredRecord), rows)
    return stream.sequence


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


def expire_records(session: Session, keep_days: float) -> None:
    old = select(StoredRecord.id).where(StoredRecord.received_at < now() - timedelta(days=keep_days))
    session.exec(delete(StoredRecord).where(col(StoredRecord.id).in_(old.limit(EXPIRED_AT_ONCE))))
