"""List results and events, whose ids only go forward."""

import time
from typing import Any

from sqlalchemy import cast, text
from sqlalchemy.dialects import postgresql
from sqlmodel import Session, col, func, select

from jetfleet_server.schemas import RecordFilter, RecordView
from jetfleet_server.store.tables import StoredRecord

SKIPPED_IF_CLOCK_IS_BEHIND = 10**10


def list_records(session: Session, kind: str, wanted: RecordFilter, up_to: int | None = None) -> list[RecordView]:
    """Oldest first: the next ones after an id, or else the latest."""
    body: Any = col(StoredRecord.body)
    equal = [(col(StoredRecord.device_id), wanted.device), (col(StoredRecord.model), wanted.model)]
    equal += [(body["job"].as_string(), wanted.job), (body["type"].as_string(), wanted.type)]
    query = select(StoredRecord).where(StoredRecord.kind == kind, *(a == b for a, b in equal if b)).limit(wanted.limit)
    if wanted.since:
        query = query.where(StoredRecord.at >= wanted.since)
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


def advance_ids(session: Session) -> None:
    """Move the next id up to the time in microseconds.

    The database may be an old copy. No server stores a record each microsecond, so this is past the original's ids.
    """
    connection, sequence = session.connection(), func.pg_get_serial_sequence("storedrecord", "id")
    own_row, on_sqlite = "sqlite_sequence WHERE name = 'storedrecord'", connection.dialect.name == "sqlite"
    last = connection.scalar(text(f"SELECT seq FROM {own_row}") if on_sqlite else select(func.nextval(sequence))) or 0
    first = clock if (clock := time.time_ns() // 1000) > last else last + SKIPPED_IF_CLOCK_IS_BEHIND
    if on_sqlite:
        connection.execute(text(f"DELETE FROM {own_row}"))
        connection.execute(text("INSERT INTO sqlite_sequence VALUES ('storedrecord', :id)"), {"id": first})
    else:
        connection.execute(select(func.setval(sequence, first)))


def _predicts(session: Session, label: str | None, min_score: float) -> Any:
    """A device may have sent anything, and that must fail no query."""
    body: Any = col(StoredRecord.body)
    if session.get_bind().dialect.name == "sqlite":
        each = func.json_each(body, "$.predictions").table_valued("value", "type")
        named, score = (func.json_extract(each.c.value, f"$.{key}") for key in ("label", "score"))
        found = select(each.c.type).where(each.c.type == "object", score >= min_score)
        return (found if label is None else found.where(named == label)).exists()
    path = "$.predictions[*] ? (@.score >= $score" + " && @.label == $label" * (label is not None) + ")"
    variables = cast({"score": min_score, "label": label}, postgresql.JSONB)
    return func.jsonb_path_exists(cast(body, postgresql.JSONB), cast(path, postgresql.JSONPATH), variables)
