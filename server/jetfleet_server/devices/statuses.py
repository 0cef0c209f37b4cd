"""Store a device's status."""

from sqlmodel import Session

from jetfleet_protocol.messages import Position, Status
from jetfleet_protocol.status import SERVING
from jetfleet_server.devices.history import record_report
from jetfleet_server.devices.rules import clones
from jetfleet_server.devices.rules.selectors import platform_facts
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import Device

MAX_EPOCH = 1 << 32  # whatever a device claims, a document must be able to name the next
SHARED_IDENTITY = "Another machine connects with its identity, and its reports are ignored. Enrol that one again."


def store_status(session: Session, device: Device, status: Status) -> bool:
    """Store a status in the device's row. Return False if it came from a clone, and was not stored."""
    moment, report = now(), status.report
    restarted = not any(run[0] == status.run for run in device.runs[-1:])
    if status.run:
        runs = [clones.Run(*run) for run in device.runs]
        last_seen = device.last_seen.timestamp() if device.last_seen else 0
        runs, is_clone = clones.heard(runs, status.run, last_seen, moment.timestamp())
        device.runs = [list(run) for run in runs]
        if is_clone:
            device.note_fault("cloned", SHARED_IDENTITY)
            return False
    record_report(session, device.id, before := device.report(), report)
    if restarted and before and before.capabilities != report.capabilities:
        device.generation += 1  # its next document has the assignments that this agent can honour
    device.last_seen, device.session, device.report_json = moment, status.session, report.model_dump_json()
    if report.position and report.position > Position(device.epoch, device.told_generation):
        device.ahead_epoch = min(MAX_EPOCH, max(device.ahead_epoch or 0, report.position.epoch))
    device.held_epoch, device.held_generation = report.position if report.position and not device.ahead else (0, 0)
    if report.platform and report.platform.fingerprint != device.fingerprint:
        device.fingerprint, device.unsettled = report.platform.fingerprint, True
    device.platform_facts, device.usable = (
        platform_facts(report.platform),
        not report.platform or report.platform.usable,
    )
    device.revocations = report.revocations
    device.serving = {name: model.version for name, model in report.models.items() if model.state == SERVING}
    if report.trusted_keys and list(report.trusted_keys) != device.trusted_keys:
        device.trusted_keys = list(report.trusted_keys)
        device.generation += 1  # its next document is signed with the newest of them, and drops the rest
    device.unsettled |= any(model.reverted for model in report.models.values())
    return True
