"""Thresholds that belong to devices, and so outlive a model's versions."""

import difflib
import json
from collections.abc import Iterator, Sequence

from sqlmodel import Session, select

from jetfleet_protocol.capabilities import THRESHOLDS
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import Conflict, NotFound
from jetfleet_server.devices.rules.selectors import joined
from jetfleet_server.devices.storage import select_devices
from jetfleet_server.models.storage import find_version
from jetfleet_server.results.rules.settings import THRESHOLD, Key
from jetfleet_server.results.settings import StoredSettings
from jetfleet_server.schemas.settings import SettingView, ThresholdOutcome, ThresholdRequest
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.models import ModelVersion
from jetfleet_server.store.tables.rollouts import Assignment


def set_thresholds(session: Session, files: Files, name: str, request: ThresholdRequest, who: str) -> ThresholdOutcome:
    latest, settings = find_version(session, name), StoredSettings(session)
    scores = ({} if request.threshold is None else {"": request.threshold}) | request.by_class
    overridden: set[str] = set()
    if request.clear:
        _clear(settings, name, list(scores), request.select)
    else:
        devices = select_devices(session, request.select, request.allow_empty)
        _require_usable(session, files, latest, list(request.by_class), devices)
        keys = {Key(THRESHOLD, name, label): score for label, score in scores.items()}
        beaten = {choice.rule for device in devices for key, choice in settings.on(device).items() if key in keys}
        for key, score in keys.items():
            settings.put(key, json.dumps(score), request.select, who)
        overridden = {settings.rows[number].selector for number in beaten if number in settings.rows} - {""}
    changed = settings.pass_on(who)
    return ThresholdOutcome(changed=changed, overridden=sorted(overridden), settings=list_thresholds(session, name))


def list_thresholds(session: Session, name: str) -> list[SettingView]:
    settings = StoredSettings(session)
    own = [row.id for row in settings.rows.values() if (row.kind, row.name) == (THRESHOLD, name)]
    holders = settings.holders([THRESHOLD]) if own else {}
    return [settings.view(number, devices=len(holders[number])) for number in own]


def lost_classes(
    session: Session, files: Files, version: ModelVersion, devices: Sequence[Device]
) -> Iterator[Conflict]:
    """Refuse a version that lacks a class for which one of the devices has a threshold."""
    settings, labels = StoredSettings(session), files.labels(version.manifest())
    keys = (rule.key for rule in settings.rules.values() if rule.key[:2] == (THRESHOLD, version.name))
    lost = {key for key in keys if key.label and not _has(labels, key.label)}
    used = {choice.rule for device in devices if lost for key, choice in settings.on(device).items() if key in lost}
    if views := [settings.view(number) for number in sorted(used)]:
        yield Conflict(
            f"{version.name}:{version.version} lacks a class that has a threshold: "
            f"{some([f'{view.label} ({view.origin})' for view in views])}.",
            "Take that back with `jetfleet model set --clear`, or add --allow-interface-change to go on without it.",
        )


def _has(labels: Sequence[str], label: str) -> bool:
    return label in labels if labels else label.isdecimal() and label == str(int(label))


def _require_usable(
    session: Session, files: Files, latest: ModelVersion, classes: Sequence[str], devices: Sequence[Device]
) -> None:
    chosen, rows = {device.id for device in devices}, select(Assignment).where(Assignment.model == latest.name)
    numbers = {latest.id, *(row.version_id for row in session.exec(rows) if row.device_id in chosen)}
    versions = [session.get_one(ModelVersion, number) for number in numbers]
    if not (decoded := [version for version in versions if version.manifest().task.kind != "raw"]):
        raise JetfleetError(f"{latest.name} has no task, so it has no threshold.", "Push it with --task.")
    known = [files.labels(version.manifest()) for version in decoded if version.has_files]
    for label in (label for label in classes if not any(_has(labels, label) for labels in known)):
        names = sorted({name for labels in known for name in labels})
        close = [name for name in names if name.lower() == label.lower()] or difflib.get_close_matches(label, names, 1)
        remedy = f"Did you mean {close[0]}?" if close else f"It has: {some(names, 20) or 'only numbers, from 0'}."
        raise JetfleetError(f"{latest.name} has no class {label!r}.", remedy)
    if old := [device.id for device in devices if device.lacks({THRESHOLDS})]:
        raise Conflict(
            f"The agent on {some(old)} is too old to obey a threshold.",
            "Upgrade it first, or leave those devices out with --select.",
        )


def _clear(settings: StoredSettings, name: str, labels: Sequence[str], selectors: Sequence[str]) -> None:
    own = [rule for rule in settings.rules.values() if rule.key[:2] == (THRESHOLD, name)]
    same = {rule.id for rule in settings.with_selector(selectors)}
    same |= {rule.id for rule in own if rule.adopted and settings.rows[rule.id].selector == joined(selectors)}
    if not (chosen := [rule for rule in own if rule.id in same and (not labels or rule.key.label in labels)]):
        others = list(dict.fromkeys(settings.rows[rule.id].selector or "all devices" for rule in own))
        remedy = f"Give the --select that it was set with: {some(others, 10)}." if own else "Nothing needs to be done."
        raise NotFound(f"{name} has no such threshold for {joined(selectors) or 'all devices'}.", remedy)
    settings.drop(chosen)
