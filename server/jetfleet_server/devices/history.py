"""Record and read what has changed on a device."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache

from sqlalchemy.orm import aliased
from sqlmodel import Session, col, delete, select

from jetfleet_protocol.messages import Report
from jetfleet_protocol.program import printable
from jetfleet_server.devices.rules.history import (
    AGENT,
    ASSIGNED,
    DATING_ERROR,
    LABEL,
    MODEL,
    PLATFORM,
    Fact,
    Span,
    spans,
)
from jetfleet_server.schemas.common import Period
from jetfleet_server.schemas.devices import ChangeView
from jetfleet_server.store.tables.devices import Change
from jetfleet_server.store.tables.rollouts import Note, Rollout

ROLLBACK_NOTE = "Asked for a rollback."
MAX_FACTS = 20_000


def record(
    session: Session, device: str, kind: str, subject: str, value: object, who: str = "", rollout: int | None = None
) -> None:
    text = printable(str(value))[:300]
    session.add(Change(device_id=device, kind=kind, subject=subject, value=text, who=who, rollout_id=rollout))


def record_labels(session: Session, device: str, old: Mapping[str, str], new: Mapping[str, str], who: str) -> None:
    for key in sorted(key for key in {*old, *new} if old.get(key) != new.get(key)):
        record(session, device, LABEL, key, new.get(key, ""), who)


def record_report(session: Session, device: str, old: Report | None, new: Report | None) -> None:
    before, after = _reported(old), _reported(new)
    for kind, subject in sorted({*before, *after}):
        value = after.get((kind, subject), "")
        if value != before.get((kind, subject)) and (value or kind == MODEL):
            record(session, device, kind, subject, value)


def _reported(report: Report | None) -> dict[tuple[str, str], str]:
    if report is None:
        return {}
    versions = {(MODEL, name): str(status.version) for name, status in report.models.items() if status.engine}
    return versions | {(AGENT, ""): report.agent_version, (PLATFORM, ""): str(report.platform or "")}


def device_changes(session: Session, device: str, period: Period) -> list[ChangeView]:
    """List all that held at any time within the period, oldest first."""
    rows = select(Change).where(Change.device_id == device).order_by(col(Change.at).desc(), col(Change.id).desc())
    latest = session.exec(rows.limit(MAX_FACTS)).all()
    facts = [Fact(row.at, row.kind, row.subject, row.value, row.rollout_id, row.who) for row in reversed(latest)]

    @cache
    def timeline(number: int) -> tuple[Rollout, list[Note]]:
        rollout = session.get_one(Rollout, number)
        notes = select(Note).where(Note.rollout_id == rollout.number).order_by(col(Note.id))
        return rollout, list(session.exec(notes))

    def view(span: Span) -> ChangeView:
        fact, cause = span.fact, span.cause
        values = {"kind": fact.kind, "subject": fact.subject, "value": fact.value, "start": fact.at, "end": span.end}
        values["who"] = cause.who if cause else fact.who
        if span.is_return:
            values |= {"who": "", "how": "the device went back by itself"}
        elif cause and cause.rollout:
            rollout, notes = timeline(cause.rollout)
            who = next((note.who for note in notes if cause.kind == ASSIGNED or _undoes(note, cause)), "")
            values |= {"rollout": rollout.number, "who": who, "how": f"rollout {rollout.number}", "note": rollout.note}
            if cause.kind != ASSIGNED:
                values |= {"how": f"rollout {rollout.number} was undone{'' if who else ' by its gates'}", "note": ""}
        elif cause:
            values["how"] = "undeployed"
        return ChangeView.model_validate(values)

    def overlaps(span: Span) -> bool:
        end = span.end if span.fact.value else span.fact.at
        return not (period.until and span.fact.at > period.until) and not (period.since and end and end < period.since)

    return [view(span) for span in spans(facts) if overlaps(span)]


def _undoes(note: Note, restored: Fact) -> bool:
    """Taking some devices from a rollout explains only what went back at that moment."""
    if re.match(r"Rollout \d+ took|Undeployed", note.text):
        return abs(note.at - restored.at) < DATING_ERROR
    return note.text.startswith((ROLLBACK_NOTE, "Cancelled."))


def expire_changes(session: Session, cutoff: datetime) -> None:
    """Delete what had ended by then. What still held stays, however old it is."""
    later, same = aliased(Change), ("device_id", "kind", "subject")
    ended = select(later.id).where(*(getattr(later, name) == getattr(Change, name) for name in same))
    ended = ended.where(later.at > Change.at, later.at < cutoff, later.value != Change.value)
    session.exec(delete(Change).where(col(Change.at) < cutoff, ended.exists()))
