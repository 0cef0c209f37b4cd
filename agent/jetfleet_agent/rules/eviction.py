"""Choose what to evict from the cache."""

from collections.abc import Iterable, Set
from typing import NamedTuple

from jetfleet_agent.rules.engines import retry_routes, routes
from jetfleet_agent.rules.planner import assignments
from jetfleet_agent.rules.steps import Observed
from jetfleet_protocol.messages import Desired


class Item(NamedTuple):
    used: int
    id: str  # a file's SHA-256 or an engine's build
    size: int


def protected(desired: Desired | None, observed: Observed) -> set[str]:
    """The files and newest engines of every desired, active and last good version."""
    manifests = [assignment.manifest for assignment in assignments(desired, observed).values()]
    manifests += [
        manifest for slot in observed.slots.values() for manifest in (slot.manifest, slot.last_good) if manifest
    ]
    kept = {slot.engine.build for slot in observed.slots.values()}
    kept |= {each.scoring.part.sha256 for each in assignments(desired, observed).values() if each.scoring}
    for manifest in manifests:
        kept.update(file.sha256 for file in manifest.files)
        for route in (*routes(manifest, observed.platform), *retry_routes(manifest, observed.platform)):
            engines = [engine for engine in observed.engines if engine.key == route.key]
            newest_passed = max((engine.rebuild for engine in engines if engine.check_for(manifest)), default=0)
            kept.update(engine.build for engine in engines if engine.rebuild >= newest_passed)
    return kept


def evictions(items: Iterable[Item], kept: Set[str], limit_bytes: float) -> list[str]:
    """Choose the least recently used items until the rest fits. Items in `kept` stay even past the limit."""
    ordered = sorted(items)
    excess = sum(item.size for item in ordered) - limit_bytes
    chosen = []
    for item in ordered:
        if excess > 0 and item.id not in kept:
            chosen.append(item.id)
            excess -= item.size
    return chosen
