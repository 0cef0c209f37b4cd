"""Count the attempts at each step. One is counted before it starts, so that work which cuts the power cannot loop."""

import threading
import time
from typing import Any

from sqlmodel import col, delete, select

from jetfleet_agent.rules import failures
from jetfleet_agent.rules.failures import BAD_PLAN, GONE_AFTER_REBOOT, Backoff
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.tables import AttemptRow
from jetfleet_protocol.failures import StepFailure, step_failure


class Attempts:
    def __init__(self, database: Database, conditions: str, boot: str, first_delay_s: float) -> None:
        """Counts made under other `conditions`, such as another agent release or configuration, are forgotten."""
        self._database, self._conditions, self._first_delay_s = database, conditions, first_delay_s
        self._boot = boot
        self._lock = threading.Lock()
        self._backoffs: dict[str, Backoff] = {}
        with database.transaction() as session:
            session.exec(delete(AttemptRow).where(col(AttemptRow.conditions) != conditions))
            mended = col(AttemptRow.kind).in_(GONE_AFTER_REBOOT) & (col(AttemptRow.boot) != boot)
            session.exec(delete(AttemptRow).where(mended, ~col(AttemptRow.running)))
            self._rows = {row.work: row for row in session.exec(select(AttemptRow))}
        for row in list(self._rows.values()):
            if row.running:
                self.fail(row.work, "interrupted", "The agent or the device stopped in the middle of this step.")
            else:
                self._note_backoff(row)

    def backoffs(self) -> dict[str, Backoff]:
        with self._lock:
            return dict(self._backoffs)

    def has_failed(self, work: str) -> bool:
        return work in self._rows and self._rows[work].kind is not None

    def begin(self, work: str) -> None:
        self._change(work, running=True)

    def end(self, work: str) -> None:
        """The step succeeded or was cancelled. Earlier failures still count until the engine serves."""
        self._change(work, running=False)

    def fail(self, work: str, kind: StepFailure, cause: str) -> Backoff:
        row = self._row(work)
        discards = row.discards + (kind in BAD_PLAN)
        attempts = 1 if failures.counts_afresh(step_failure(row.kind) if row.kind else None, kind) else row.attempts + 1
        lasting = failures.is_lasting(kind, attempts, discards)
        changes: dict[str, Any] = {
            "attempts": attempts,
            "discards": discards,
            "kind": kind,
            "cause": cause,
            "lasting": lasting,
        }
        self._note_backoff(AttemptRow(**row.model_dump() | changes))  # first: the disk may be what failed
        self._change(work, running=False, **changes)
        return self._backoffs[work]

    def forget(self, work: str) -> None:
        with self._lock:
            self._backoffs.pop(work, None)
        if self._rows.pop(work, None):
            with self._database.transaction() as session:
                session.exec(delete(AttemptRow).where(col(AttemptRow.work) == work))

    def forget_kind(self, kind: StepFailure) -> None:
        for work in [work for work, row in list(self._rows.items()) if row.kind == kind]:
            self.forget(work)

    def _row(self, work: str) -> AttemptRow:
        return self._rows.get(work) or AttemptRow(work=work, conditions=self._conditions, boot=self._boot)

    def _change(self, work: str, **changes: Any) -> None:
        changes["boot"] = self._boot
        self._rows[work] = AttemptRow(**self._row(work).model_dump() | changes)
        with self._database.transaction() as session:
            session.merge(self._rows[work])

    def _note_backoff(self, row: AttemptRow) -> None:
        if row.kind is None:
            return
        delay = failures.retry_delay(kind := step_failure(row.kind), row.attempts, self._first_delay_s)
        failure = failures.failure(kind, row.cause, row.attempts)
        with self._lock:
            self._backoffs[row.work] = Backoff(failure, time.monotonic() + delay, row.lasting)
