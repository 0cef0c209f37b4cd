"""Operator actions on jobs, and on which single results devices send."""

from collections.abc import Sequence

from jetfleet_protocol.jobs import Job, Reporting
from jetfleet_server.auth.actions import Action
from jetfleet_server.results.jobs import JOB, REPORTING, delete_job, store_job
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
