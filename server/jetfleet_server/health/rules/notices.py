"""Group many alerts of one kind into one notice."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from html import escape

from jetfleet_protocol.wording import counted, some
from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.schemas.health import AlertGroup, AlertView

LONGEST_WAIT_FACTOR = 5
NAMED_DEVICES = 100
NAMES_SAY_MORE = 3

Labels = Mapping[str, Mapping[str, str]]  # by device


def is_due(times: Sequence[float], quiet_s: float, now: float) -> bool:
    """Say whether to send a notice now.

    The broker notices dead devices one by one, so a notice waits until no new alert joins it.
    """
    return now - max(times) >= quiet_s or now - min(times) >= LONGEST_WAIT_FACTOR * quiet_s


def grouped(alerts: Sequence[AlertView], labels: Labels) -> list[AlertGroup]:
    """Group alerts by kind, the worst first."""
    by_kind = defaultdict(list)
    for alert in alerts:
        by_kind[alert.kind].append(alert)
    groups = []
    for kind in (kind for kind in KINDS if kind in by_kind):
        devices = sorted({alert.device for alert in by_kind[kind]})
        first = min(by_kind[kind], key=lambda alert: (alert.device, alert.subject))
        groups.append(
            AlertGroup(
                kind=kind,
                title=first.title,
                severity=first.severity,
                count=len(devices),
                devices=devices[:NAMED_DEVICES],
                where=where(devices, labels),
                example=first.message,
                remedy=first.remedy,
                since=min(alert.began_at or alert.fired_at for alert in by_kind[kind]),
            )
        )
    return groups


def where(devices: Sequence[str], labels: Labels) -> str:
    """Name the label that most of these devices have, and that best sets them apart from the rest."""
    theirs = Counter(pair for device in devices for pair in labels.get(device, {}).items())
    common = {pair for pair, count in theirs.items() if count > max(NAMES_SAY_MORE, len(devices) / 2)}
    everyones = Counter(pair for own in labels.values() for pair in own.items() if pair in common)
    telling = [pair for pair in sorted(common) if theirs[pair] / len(devices) > 1.5 * everyones[pair] / len(labels)]
    if not telling:
        return ""
    key, value = best = max(telling, key=lambda pair: theirs[pair] ** 2 / everyones[pair])
    return f"{theirs[best]} of the {everyones[best]} with {key}={value}"


def headline(group: AlertGroup, cleared: bool, link: str) -> str:
    """Write a notice for Slack. Escaping keeps a device's words from becoming a link or a mention."""
    who = group.devices[0] if group.count == 1 else counted(group.count, "device")
    lines = [f"{'Cleared' if cleared else group.severity.capitalize()}: {group.title}, on {who}."]
    if group.count > 1:
        lines.append(f"{group.where + ': ' if group.where else ''}{some(group.devices, total=group.count)}")
    if not cleared:
        lines += [group.example if group.count == 1 else f"{group.devices[0]}: {group.example}", group.remedy]
    return escape("\n".join([*lines, link]), quote=False)
