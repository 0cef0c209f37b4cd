"""Operator actions on jobs, and on which single results devices send."""

from collections.abc import Sequence

from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.jobs import Capturing, Job, Reporting
from jetfleet_server.auth.actions import Action
from jetfleet_server.results import captures
from jetfleet_server.results.jobs import JOB, REPORTING, delete_job, store_capturing, store_job
from jetfleet_server.schemas.captures import CaptureDeletion, CapturingView
from jetfleet_server.schemas.results import JobView


def put_job(action: Action, job: Job, selectors: Sequence[str]) -> JobView:
    with action.transaction() as session:
        return store_job(session, job, selectors)


def remove_job(action: Action, name: str) -> None:
    with action.transaction() as session:
        delete_job(session, JOB, name)


def put_reporting(action: Action, reporting: Reporting, selectors: Sequence[str]) -> JobView:
    with action.transaction() as session:
        return store_job(session, reporting, selectors)


def remove_reporting(action: Action, model: str, selectors: Sequence[str]) -> None:
    with action.transaction() as session:
        delete_job(session, REPORTING, model, selectors)


def put_capturing(action: Action, capturing: Capturing, selectors: Sequence[str]) -> CapturingView:
    with action.transaction() as session:
        return store_capturing(session, capturing, selectors)


def remove_capturing(action: Action, model: str, selectors: Sequence[str]) -> None:
    with action.transaction() as session:
        delete_job(session, CAPTURE, model, selectors)


def read_capture(action: Action, number: int) -> bytes:
    """Pictures may show people, so reading one needs the operator role and is audited."""
    with action.audited(while_held=True), action.server.database.read() as session:
        return captures.capture_jpeg(session, number)


def delete_captures(action: Action, wanted: CaptureDeletion) -> int:
    with action.transaction(while_held=True) as session:
        return captures.delete_captures(session, wanted)
