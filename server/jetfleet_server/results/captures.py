"""Store, find and delete the frames that devices have captured."""

import base64
from datetime import datetime
from typing import Any

from sqlalchemy.orm import defer
from sqlmodel import Session, col, delete, func, select

from jetfleet_protocol.captures import MAX_JPEG_BYTES, Captured
from jetfleet_server.core.errors import NotFound
from jetfleet_server.schemas.captures import CaptureDeletion, CaptureFilter, CaptureView
from jetfleet_server.store.tables.results import Capture

JPEG_START = b"\xff\xd8\xff"
DROPPED_AT_ONCE = 200


def capture_row(body: dict[str, Any]) -> dict[str, Any] | None:
    """Return the columns that a record's body gives, or None if it is malformed."""
    try:
        captured, jpeg = Captured.model_validate(body), base64.b64decode(body["jpeg"])
    except (KeyError, TypeError, ValueError):
        return None
    if not (jpeg.startswith(JPEG_START) and len(jpeg) <= MAX_JPEG_BYTES):
        return None
    text = captured.model_dump_json(exclude_none=True)
    return {"model": captured.model, "size": len(jpeg) + len(text), "captured_json": text, "jpeg": jpeg}


def list_captures(session: Session, wanted: CaptureFilter, before: int | None = None) -> list[CaptureView]:
    """List them oldest first, or with `before`, newest first from that id."""
    query = select(Capture).options(defer(Capture.jpeg))  # type: ignore[arg-type]
    query = query.where(Capture.id > wanted.after, *_matching(wanted)).limit(wanted.limit)
    query = (
        query.where(Capture.id < before).order_by(col(Capture.id).desc()) if before else query.order_by(col(Capture.id))
    )
    return [
        CaptureView(
            **dict(Captured.model_validate_json(row.captured_json)),
            id=row.id,
            device=row.device_id,
            time=row.at,
            size=row.size,
        )
        for row in session.exec(query)
    ]


def capture_jpeg(session: Session, number: int) -> bytes:
    if row := session.get(Capture, number):
        return row.jpeg
    raise NotFound(f"There is no capture {number}.", "It may have expired. `jetfleet captures list` shows the others.")


def delete_captures(session: Session, wanted: CaptureDeletion) -> int:
    by_id = [col(Capture.id).in_(wanted.ids)] if wanted.ids else []
    return session.exec(delete(Capture).where(*by_id, *_matching(wanted))).rowcount


def expire_captures(session: Session, cutoff: datetime, limit_bytes: float) -> bool:
    """Delete some that are too old or past the limit, and return whether there may be more.

    The device that takes the most room loses its oldest first, so that one cannot push out those of the others.
    """
    old = list(session.exec(select(Capture.id).where(Capture.received_at < cutoff).limit(DROPPED_AT_ONCE)))
    sizes = dict(session.exec(select(Capture.device_id, func.sum(Capture.size)).group_by(Capture.device_id)).all())
    if not old and (excess := int(sum(sizes.values())) - limit_bytes) > 0:
        own = select(Capture.id, Capture.size).where(Capture.device_id == max(sizes, key=sizes.__getitem__))
        for number, size in session.exec(own.order_by(col(Capture.id)).limit(DROPPED_AT_ONCE // 10)).all():
            old, excess = old + [number] * (excess > 0), excess - size
    session.exec(delete(Capture).where(col(Capture.id).in_(old)))
    return bool(old)


def _matching(wanted: CaptureFilter | CaptureDeletion) -> list[Any]:
    return [
        column == value
        for column, value in ((Capture.model, wanted.model), (Capture.device_id, wanted.device))
        if value
    ]
