"""Jobs, and requests for single results or for captures."""

from collections.abc import Sequence

from sqlmodel import Session, select

from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import MAX_JOBS, Capturing, Job, Reporting, require_storable
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import NotFound
from jetfleet_server.devices.rules.selectors import parse
from jetfleet_server.devices.storage import all_devices, select_devices, select_ids
from jetfleet_server.models.storage import find_version
from jetfleet_server.results.rules.settings import JOB, REPORTING, Key, key_of, may_overlap
from jetfleet_server.results.settings import StoredSettings
from jetfleet_server.schemas.captures import CapturingView
from jetfleet_server.schemas.results import JobView
from jetfleet_server.schemas.settings import Selection
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.results import Setting
from jetfleet_server.store.tables.rollouts import Assignment


def store_job(session: Session, spec: Job | Reporting, where: Selection, who: str) -> JobView:
    latest, settings = find_version(session, spec.model), StoredSettings(session)
    devices = select_devices(session, where.select, where.allow_empty)
    if isinstance(spec, Job) and spec.sample:
        chosen, rows = {device.id for device in devices}, select(Assignment).where(Assignment.model == spec.model)
        assigned = {row.version_id for row in session.exec(rows) if row.device_id in chosen}
        for version in [session.get_one(ModelVersion, number) for number in assigned] or [latest]:
            require_storable(version.manifest())
    row = settings.put(key_of(spec), spec.model_dump_json(), where.select, who)
    if full := [device.id for device in devices if sum(key.kind == JOB for key in settings.on(device)) > MAX_JOBS]:
        raise JetfleetError(f"{some(full)} would have over {MAX_JOBS} jobs.", "Remove one, or select fewer devices.")
    settings.pass_on(who)
    return _view(row, devices, [])


def store_capturing(session: Session, spec: Capturing, where: Selection, who: str) -> CapturingView:
    if not find_version(session, spec.model).manifest().task.takes_pictures:
        raise JetfleetError(f"{spec.model} has no task that takes pictures.", "Push it with --task.")
    devices, settings = select_devices(session, where.select, where.allow_empty), StoredSettings(session)
    row = settings.put(key_of(spec), spec.model_dump_json(), where.select, who)
    settings.pass_on(who)
    return _capturing_view(row, devices)


def turn_off(session: Session, key: Key, selectors: Sequence[str], who: str) -> list[str]:
    """End a job or a request on the devices that match, now and later. Return those that had it."""
    settings = StoredSettings(session)
    if not any(rule.key == key for rule in settings.rules.values()):
        if key.kind == CAPTURE:
            raise NotFound(f"No frames of {key.name} are captured.", "`jetfleet captures list` shows what is.")
        what = f"There is no job {key.name!r}." if key.kind == JOB else f"{key.name} has no single results turned on."
        raise NotFound(what, "`jetfleet job list` shows what there is.")
    if selectors and not any(rule.key == key for rule in settings.with_selector(selectors)):
        select_ids(session, selectors)  # a misspelt one is refused
    settings.turn_off(key, selectors, who)
    return settings.pass_on(who)


def models_of_job(session: Session, name: str) -> set[str]:
    rows = session.exec(select(Setting).where(Setting.kind == JOB, Setting.name == name))
    return {Job.model_validate_json(row.spec_json).model for row in rows if row.spec_json}


def list_jobs(session: Session) -> list[JobView]:
    return [_view(*found) for kind in (JOB, REPORTING) for found in _with_devices(session, kind)]


def list_capturing(session: Session) -> list[CapturingView]:
    return [_capturing_view(row, devices) for row, devices, _ in _with_devices(session, CAPTURE)]


def _with_devices(session: Session, kind: str) -> list[tuple[Setting, list[Device], list[str]]]:
    settings = StoredSettings(session)
    rows = sorted((row for row in settings.rows.values() if row.kind == kind), key=lambda row: row.name)
    holders, devices = settings.holders([kind]), {device.id: device for device in all_devices(session)} if rows else {}

    def off(row: Setting) -> list[str]:
        later = (other for other in rows if other.name == row.name and other.id > row.id and not other.spec_json)
        return [other.selector for other in later if may_overlap(parse(row.selector), parse(other.selector))]

    return [(row, [devices[name] for name in holders[row.id]], off(row)) for row in rows if row.spec_json]


def _capturing_view(row: Setting, devices: Sequence[Device]) -> CapturingView:
    return CapturingView(
        capturing=Capturing.model_validate_json(row.spec_json or ""),
        select=row.selector,
        devices=[device.id for device in devices],
        unwilling=[device.id for device in devices if device.lacks({CAPTURE})],
    )


def _view(row: Setting, devices: Sequence[Device], off: list[str]) -> JobView:
    is_job, spec = row.kind == JOB, row.spec_json or ""
    statuses = {d.id: report.jobs.get(row.name) if is_job and (report := d.report()) else None for d in devices}
    return JobView(
        job=Job.model_validate_json(spec) if is_job else None,
        reporting=Reporting.model_validate_json(spec),
        select=row.selector,
        devices=statuses,
        off=off,
    )
