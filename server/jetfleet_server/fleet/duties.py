"""Jobs, and requests for single results. Both stand for whichever devices match, now or later."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlmodel import Session, col, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import MAX_JOBS, Job, Reporting, require_storable
from jetfleet_protocol.messages import Desired
from jetfleet_server.errors import NotFound
from jetfleet_server.fleet.devices import all_devices, facts, select_devices
from jetfleet_server.fleet.registry import find_version
from jetfleet_server.rules.selection import Facts, Term, joined, matches, parse
from jetfleet_server.rules.wording import some
from jetfleet_server.schemas import DutyView
from jetfleet_server.store.tables import Assignment, Device, Duty, ModelVersion

JOB, REPORTING = "job", "reporting"

Key = tuple[str, str]  # kind and name


def put_duty(session: Session, spec: Job | Reporting, selectors: Sequence[str]) -> DutyView:
    """One of the same name is replaced."""
    latest = find_version(session, spec.model)
    kind, name = _key(spec)
    devices = select_devices(session, selectors)
    if kind == JOB and spec.sample:
        chosen, rows = {device.id for device in devices}, select(Assignment).where(Assignment.model == spec.model)
        assigned = {row.version_id for row in session.exec(rows) if row.device_id in chosen}
        for version in [session.get_one(ModelVersion, number) for number in assigned] or [latest]:
            require_storable(version.manifest())
    if old := session.get(Duty, (kind, name)):
        _tell(session, old)
    duty = session.merge(Duty(kind=kind, name=name, selector=joined(selectors), spec_json=spec.model_dump_json()))
    jobs = [parse(job.selector) for job in _all(session, JOB)] if kind == JOB else []
    if full := [
        d.id for d in devices if len(jobs) > MAX_JOBS and sum(matches(job, facts(d)) for job in jobs) > MAX_JOBS
    ]:
        raise JetfleetError(f"{some(full)} would have over {MAX_JOBS} jobs.", "Remove one, or select fewer devices.")
    _tell(session, duty)
    return _view(duty, devices)


def remove_duty(session: Session, kind: str, name: str) -> None:
    if not (duty := session.get(Duty, (kind, name))):
        what = f"There is no job {name!r}." if kind == JOB else f"{name} has no single results turned on."
        raise NotFound(what, "`jetfleet job list` shows what there is.")
    _tell(session, duty)
    session.delete(duty)


def list_duties(session: Session) -> list[DutyView]:
    devices = all_devices(session)
    return [_view(duty, _holders(duty, devices)) for kind in (JOB, REPORTING) for duty in _all(session, kind)]


def all_duties(session: Session) -> Sequence[Duty]:
    return session.exec(select(Duty).order_by(col(Duty.name))).all()


def duties_of(device: Device, duties: Sequence[Duty]) -> tuple[tuple[Job, ...], tuple[Reporting, ...]]:
    known = facts(device) if duties else {}
    own = [(duty.kind, spec) for duty in duties if (spec := _spec_for(duty, parse(duty.selector), known))]
    return (
        tuple(Job.model_validate_json(spec) for kind, spec in own if kind == JOB)[:MAX_JOBS],
        tuple(Reporting.model_validate_json(spec) for kind, spec in own if kind == REPORTING),
    )


def differing_duties(device: Device, duties: Sequence[Duty], document: Desired) -> dict[Key, Job | Reporting | None]:
    """What the document has wherever the server would give the device something else."""
    ours = {_key(spec): spec for specs in duties_of(device, duties) for spec in specs}
    theirs = {_key(spec): spec for specs in (document.jobs, document.reporting) for spec in specs}
    return {key: theirs.get(key) for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key)}


def adopt_duties(session: Session, documents: Iterable[tuple[Device, Desired]]) -> None:
    """Each lasts until that duty is next put or removed. All at once, since a duty's row lists its devices."""
    duties, kept = all_duties(session), defaultdict[Key, dict[str, str | None]](dict)
    for device, document in documents:
        for key, spec in differing_duties(device, duties, document).items():
            kept[key][device.id] = spec.model_dump_json() if spec else None
    for (kind, name), texts in kept.items():
        if duty := session.get(Duty, (kind, name)):
            duty.adopted = duty.adopted | texts
        else:
            first, text = next((device, text) for device, text in texts.items() if text)
            session.add(Duty(kind=kind, name=name, selector=f"id={first}", spec_json=text, adopted=texts))


def _key(spec: Job | Reporting) -> Key:
    return (JOB, spec.name) if isinstance(spec, Job) else (REPORTING, spec.model)


def _spec_for(duty: Duty, terms: Sequence[Term], known: Facts) -> str | None:
    return duty.adopted.get(known["id"], duty.spec_json if matches(terms, known) else None)


def _holders(duty: Duty, devices: Sequence[Device]) -> list[Device]:
    terms = parse(duty.selector)
    return [device for device in devices if _spec_for(duty, terms, facts(device))]


def _all(session: Session, kind: str) -> Sequence[Duty]:
    return session.exec(select(Duty).where(Duty.kind == kind).order_by(col(Duty.name))).all()


def _tell(session: Session, duty: Duty) -> None:
    for device in _holders(duty, all_devices(session)):
        device.generation += 1


def _view(duty: Duty, devices: Sequence[Device]) -> DutyView:
    is_job = duty.kind == JOB
    statuses = {d.id: report.jobs.get(duty.name) if is_job and (report := d.report()) else None for d in devices}
    return DutyView(
        job=Job.model_validate_json(duty.spec_json) if is_job else None,
        reporting=Reporting.model_validate_json(duty.spec_json),
        select=duty.selector,
        devices=statuses,
    )
