"""Jobs, and requests for single results or for captures. All apply to whichever devices match, now or later."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlmodel import Session, col, select

from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import MAX_JOBS, Capturing, Job, Reporting, require_storable
from jetfleet_protocol.messages import Desired
from jetfleet_server.core.errors import NotFound
from jetfleet_server.core.wording import some
from jetfleet_server.devices.rules.selectors import Facts, Term, joined, matches, parse
from jetfleet_server.devices.storage import all_devices, facts, select_devices
from jetfleet_server.models.storage import find_version
from jetfleet_server.schemas.captures import CapturingView
from jetfleet_server.schemas.results import JobView
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.results import JobRow
from jetfleet_server.store.tables.rollouts import Assignment

JOB, REPORTING = "job", "reporting"

Key = tuple[str, str]  # kind and name
Spec = Job | Reporting | Capturing


def store_job(session: Session, spec: Job | Reporting, selectors: Sequence[str]) -> JobView:
    """Store a job or a request for single results, in place of any of the same name."""
    latest = find_version(session, spec.model)
    kind, _ = _key(spec)
    devices = select_devices(session, selectors)
    if kind == JOB and spec.sample:
        chosen, rows = {device.id for device in devices}, select(Assignment).where(Assignment.model == spec.model)
        assigned = {row.version_id for row in session.exec(rows) if row.device_id in chosen}
        for version in [session.get_one(ModelVersion, number) for number in assigned] or [latest]:
            require_storable(version.manifest())
    row = _replace(session, spec, selectors)
    jobs = [parse(job.selector) for job in _all(session, JOB)] if kind == JOB else []
    if full := [
        d.id for d in devices if len(jobs) > MAX_JOBS and sum(matches(job, facts(d)) for job in jobs) > MAX_JOBS
    ]:
        raise JetfleetError(f"{some(full)} would have over {MAX_JOBS} jobs.", "Remove one, or select fewer devices.")
    return _view(row, devices)


def store_capturing(session: Session, spec: Capturing, selectors: Sequence[str]) -> CapturingView:
    task = find_version(session, spec.model).manifest().task
    if task.kind == RAW or not task.preprocessing:
        raise JetfleetError(f"{spec.model} has no task that takes pictures.", "Push it with --task.")
    devices = select_devices(session, selectors)
    return _capturing_view(_replace(session, spec, selectors), devices)


def list_capturing(session: Session) -> list[CapturingView]:
    return [_capturing_view(row, _holders(row, all_devices(session))) for row in _all(session, CAPTURE)]


def delete_job(session: Session, kind: str, name: str, selectors: Sequence[str] = ()) -> None:
    """Delete a job or a request for single results. With selectors, end it only on the devices that match now."""
    if not (row := session.get(JobRow, (kind, name))):
        if kind == CAPTURE:
            raise NotFound(f"No frames of {name} are captured.", "`jetfleet captures list` shows what is.")
        what = f"There is no job {name!r}." if kind == JOB else f"{name} has no single results turned on."
        raise NotFound(what, "`jetfleet job list` shows what there is.")
    if not selectors:
        _tell(session, row)
        session.delete(row)
        return
    devices = _holders(row, select_devices(session, selectors))
    row.adopted = row.adopted | dict.fromkeys(device.id for device in devices)
    for device in devices:
        device.generation += 1


def list_jobs(session: Session) -> list[JobView]:
    devices = all_devices(session)
    return [_view(row, _holders(row, devices)) for kind in (JOB, REPORTING) for row in _all(session, kind)]


def all_job_rows(session: Session) -> Sequence[JobRow]:
    return session.exec(select(JobRow).order_by(col(JobRow.name))).all()


def jobs_of(
    device: Device, job_rows: Sequence[JobRow]
) -> tuple[tuple[Job, ...], tuple[Reporting, ...], tuple[Capturing, ...]]:
    known = facts(device) if job_rows else {}
    own = [(row.kind, spec) for row in job_rows if (spec := _spec_for(row, parse(row.selector), known))]
    return (
        tuple(Job.model_validate_json(spec) for kind, spec in own if kind == JOB)[:MAX_JOBS],
        tuple(Reporting.model_validate_json(spec) for kind, spec in own if kind == REPORTING),
        tuple(Capturing.model_validate_json(spec) for kind, spec in own if kind == CAPTURE),
    )


def differing_jobs(device: Device, job_rows: Sequence[JobRow], document: Desired) -> dict[Key, Spec | None]:
    """Return the document's jobs wherever they differ from those that the server would give the device."""
    ours = {_key(spec): spec for specs in jobs_of(device, job_rows) for spec in specs}
    theirs = {_key(spec): spec for specs in (document.jobs, document.reporting, document.capturing) for spec in specs}
    return {key: theirs.get(key) for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key)}


def adopt_jobs(session: Session, documents: Iterable[tuple[Device, Desired]]) -> None:
    """Let devices keep the jobs that they have, until each job is next changed.

    Do all at once, as a row lists its devices.
    """
    job_rows, kept = all_job_rows(session), defaultdict[Key, dict[str, str | None]](dict)
    for device, document in documents:
        for key, spec in differing_jobs(device, job_rows, document).items():
            kept[key][device.id] = spec.model_dump_json() if spec else None
    for (kind, name), texts in kept.items():
        if row := session.get(JobRow, (kind, name)):
            row.adopted = row.adopted | texts
        else:
            first, text = next((device, text) for device, text in texts.items() if text)
            session.add(JobRow(kind=kind, name=name, selector=f"id={first}", spec_json=text, adopted=texts))


def _replace(session: Session, spec: Spec, selectors: Sequence[str]) -> JobRow:
    kind, name = _key(spec)
    if old := session.get(JobRow, (kind, name)):
        _tell(session, old)
    row = session.merge(JobRow(kind=kind, name=name, selector=joined(selectors), spec_json=spec.model_dump_json()))
    _tell(session, row)
    return row


def _capturing_view(row: JobRow, devices: Sequence[Device]) -> CapturingView:
    return CapturingView(
        capturing=Capturing.model_validate_json(row.spec_json),
        select=row.selector,
        devices=[device.id for device in devices],
        unwilling=[device.id for device in devices if device.lacks({CAPTURE})],
    )


def _key(spec: Spec) -> Key:
    if isinstance(spec, Capturing):
        return CAPTURE, spec.model
    return (JOB, spec.name) if isinstance(spec, Job) else (REPORTING, spec.model)


def _spec_for(row: JobRow, terms: Sequence[Term], known: Facts) -> str | None:
    return row.adopted.get(known["id"], row.spec_json if matches(terms, known) else None)


def _holders(row: JobRow, devices: Sequence[Device]) -> list[Device]:
    terms = parse(row.selector)
    return [device for device in devices if _spec_for(row, terms, facts(device))]


def _all(session: Session, kind: str) -> Sequence[JobRow]:
    return session.exec(select(JobRow).where(JobRow.kind == kind).order_by(col(JobRow.name))).all()


def _tell(session: Session, row: JobRow) -> None:
    for device in _holders(row, all_devices(session)):
        device.generation += 1


def _view(row: JobRow, devices: Sequence[Device]) -> JobView:
    is_job = row.kind == JOB
    statuses = {d.id: report.jobs.get(row.name) if is_job and (report := d.report()) else None for d in devices}
    return JobView(
        job=Job.model_validate_json(row.spec_json) if is_job else None,
        reporting=Reporting.model_validate_json(row.spec_json),
        select=row.selector,
        devices=statuses,
    )
