"""Operator actions on jobs, thresholds, single results and captures."""

from collections.abc import Sequence

from sqlmodel import select

from jetfleet_protocol.jobs import Capturing, Job, Reporting
from jetfleet_server.auth.actions import Action, on
from jetfleet_server.results import captures, jobs, thresholds
from jetfleet_server.results.rules.settings import JOB, Key, described, key_of
from jetfleet_server.schemas.captures import CaptureDeletion, CapturingView
from jetfleet_server.schemas.results import JobView
from jetfleet_server.schemas.settings import Selection, ThresholdOutcome, ThresholdRequest
from jetfleet_server.store.tables.results import Capture


def put_job(action: Action, spec: Job | Reporting, where: Selection) -> JobView:
    with _setting(action, spec, where).transaction() as session:
        action.reaches((view := jobs.store_job(session, spec, where, action.who)).devices)
        return view


def put_capturing(action: Action, spec: Capturing, where: Selection) -> CapturingView:
    with _setting(action, spec, where).transaction() as session:
        action.reaches((view := jobs.store_capturing(session, spec, where, action.who)).devices)
        return view


def turn_off(action: Action, key: Key, selectors: Sequence[str]) -> None:
    with action.to(f"Turn off the {key.title} {on(selectors)}", _models(action, key)).transaction() as session:
        action.reaches(jobs.turn_off(session, key, selectors, action.who))


def set_thresholds(action: Action, name: str, request: ThresholdRequest) -> ThresholdOutcome:
    scores = [
        *[f"{request.threshold}"] * (request.threshold is not None),
        *map("{0[0]}={0[1]}".format, request.by_class.items()),
    ]
    what = f"Clear thresholds of {name}" if request.clear else f"Set the threshold of {name} to {', '.join(scores)}"
    with action.to(f"{what} {on(request.select)}", [name]).transaction() as session:
        action.reaches(
            (done := thresholds.set_thresholds(session, action.server.files, name, request, action.who)).changed
        )
        return done


def _setting(action: Action, spec: Job | Reporting | Capturing, where: Selection) -> Action:
    key = key_of(spec)
    summary = f"Set the {key.title} {on(where.select)}: {described(key.kind, spec.model_dump_json())}"
    return action.to(summary, {spec.model, *_models(action, key)})


def _models(action: Action, key: Key) -> set[str]:
    """A job can take the place of another model's job of the same name."""
    with action.server.database.read() as session:
        return jobs.models_of_job(session, key.name) if key.kind == JOB else {key.name}


def read_capture(action: Action, number: int) -> bytes:
    """Pictures may show people, so reading one needs the operator role and is audited."""
    with action.server.database.read() as session:
        about = session.exec(select(Capture.model, Capture.device_id).where(Capture.id == number)).all()
    action.to(f"Fetch capture {number}", (model for model, _ in about), (device for _, device in about))
    with action.audited(while_held=True), action.server.database.read() as session:
        return captures.capture_jpeg(session, number)


def delete_captures(action: Action, wanted: CaptureDeletion) -> int:
    action.to("Delete captures", [wanted.model] if wanted.model else None, filter(None, [wanted.device]))
    with action.transaction(while_held=True) as session:
        return captures.delete_captures(session, wanted)
