"""Waves by a label, and the time zone in which each device reads a window."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from zoneinfo import ZoneInfoNotFoundError

from jetfleet_protocol.capabilities import ZONES
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.window import ZONE_LABEL, Window, zone_named
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import Conflict
from jetfleet_server.devices.storage import facts
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollouts import PlannedWindow
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import Device


def groups_of(policy: Policy, devices: Sequence[Device]) -> dict[str, str]:
    """Return each device's value of the label that makes the waves."""
    if not (policy.waves_by and devices):
        return {}
    groups = {device.id: value for device in devices if (value := facts(device).get(policy.waves_by))}
    if not groups:
        keys = sorted({key for device in devices for key in device.labels})
        raise JetfleetError(
            f"No selected device has a label {policy.waves_by}.", f"In use: {some(keys, 12) or 'none'}."
        )
    if unknown := [value for value in policy.wave_order if value not in groups.values()]:
        known = some(sorted(set(groups.values())), 12)
        raise JetfleetError(f"No selected device has {policy.waves_by}={unknown[0]}.", f"In use: {known}.")
    return groups


def window_for(device: Device, text: str | None) -> dict[str, str | None]:
    """Give the window and its zone as a document has them. A zone in the window wins over the device's label."""
    if not text:
        return {"window": None, "zone": None}
    window = Window.from_text(text)
    zone = window.zone or ((label := device.labels.get(ZONE_LABEL)) and (_valid(label) or label))
    return {"window": str(window._replace(zone=None)), "zone": zone and zone[:64]}


def zone_refusals(policy: Policy, devices: Sequence[Device]) -> Iterator[Conflict]:
    zoned = [device for device in devices if policy.window and (policy.zone or ZONE_LABEL in device.labels)]
    if wrong := [device.id for device in zoned if not (policy.zone or _valid(device.labels[ZONE_LABEL]))]:
        yield Conflict(f"The label {ZONE_LABEL} of {some(wrong)} names no time zone.", "Write it as Europe/Berlin.")
    if old := [device.id for device in zoned if device.lacks({ZONES})]:
        yield Conflict(
            f"The agent on {some(old)} is too old to read a window in any zone but its own.",
            "Upgrade it first, or leave those devices out with --select.",
        )


def planned_windows(policy: Policy, devices: Sequence[Device]) -> list[PlannedWindow]:
    if not policy.window:
        return []
    window, alike = Window.from_text(policy.window), defaultdict(list)
    for device in devices:
        own = report.zone if (report := device.report()) else None
        sources = ((window.zone, "the window"), (device.labels.get(ZONE_LABEL), "the label"))
        zone, source = next((each for each in sources if each[0]), (own, "the device's clock"))
        alike[facts(device).get(policy.waves_by or "site", ""), zone or "", source].append(device.id)
    openings = dict.fromkeys(zone for _, zone, _ in alike)
    for zone in filter(None, openings):
        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            openings[zone] = window._replace(zone=_valid(zone) or zone).next_open(now())
    return [
        PlannedWindow(
            group=group, zone=_valid(zone) or zone or None, zone_from=source, opens_at=openings[zone], devices=names
        )
        for (group, zone, source), names in sorted(alike.items())
    ]


@cache
def _valid(zone: str) -> str | None:
    with suppress(ValueError):
        return zone_named(zone)
    return None
