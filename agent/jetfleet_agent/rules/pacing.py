"""Health changes with every request, and each change costs a message. So it is told only when it matters."""

from collections.abc import Mapping
from typing import NamedTuple

from jetfleet_protocol.messages import TRIAL, Desired
from jetfleet_protocol.status import Health, ModelStatus

LONGEST_SILENCE_S = 60


class Told(NamedTuple):
    occasion: object
    health: Health | None
    first_at: float
    at: float


def paced(
    models: Mapping[str, ModelStatus], desired: Desired | None, told: Mapping[str, Told], now: float
) -> dict[str, Told]:
    """Afresh for each new document, engine or crash; and on trial, at ever longer intervals."""
    on_trial = {a.manifest.name for a in desired.models if a.phase == TRIAL} if desired else set()
    result = {}
    for name, status in models.items():
        occasion = (desired and desired.position, status.digest, status.engine, status.health and status.health.crashes)
        last = told.get(name)
        if last is None or last.occasion != occasion:
            last = Told(occasion, status.health, now, now)
        elif name in on_trial and now - last.at >= min(LONGEST_SILENCE_S, max(0.9, (now - last.first_at) / 5)):
            last = last._replace(health=status.health, at=now)
        result[name] = last
    return result
