"""Telemetry, results and events: stored exactly once, listed, and expired."""

from datetime import datetime, timedelta, timezone

from sqlmodel import Session, col, delete, insert, select

from jetfleet_protocol.messages import Records
from jetfleet_server.schemas import RecordView
from jetfleet_server.store.tables import Device, StoredRecord, Stream, now

EXPIRED_AT_ONCE = 20_000


def store_records(session: Session, device: Device, batch: Records) -> int:
    """Store what is new, and return the sequence number to acknowledge."""
    stream = session.get(Stream, (device.id, batch.stream)) or Stream(device_id=device.id, id=batch.stream)
    received, rows = now(), []
    for record in batch.records:
        if record.sequence <= stream.sequence:
            continue
        stream.dropped += record.sequence - stream.sequence - 1
        stream.sequence = record.sequence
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


def list_records(
    session: Session,
    kind: str,
    limit: int,
    device: str | None = None,
    model: str | None = None,
    after: int | None = None,
) -> list[RecordView]:
    """Oldest first: the next ones after an id, or else the latest."""
    query = select(StoredRecord).where(StoredRecord.kind == kind).limit(limit)
    if device:
        query = query.where(StoredRecord.device_id == device)
    if model:
        query = query.where(StoredRecord.model == model)
    if after is None:
        rows = session.exec(query.order_by(col(StoredRecord.id).desc())).all()[::-1]
    else:
        rows = session.exec(query.where(StoredRecord.id > after).order_by(col(StoredRecord.id))).all()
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
