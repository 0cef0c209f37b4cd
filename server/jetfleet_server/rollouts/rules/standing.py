"""Decide which standing rollouts a device belongs in, when it enrols or changes after they were started."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jetfleet_server.devices.rules.selectors import PLATFORM_FACTS, Facts, Term, matches


class Standing(NamedTuple):
    id: int
    terms: Sequence[Term]
    finished: bool

    def keeps(self, facts: Facts) -> bool:
        """Say whether this rollout still holds a device.

        A new label can move it to an older rollout, but an upgrade must not.
        """
        return matches((term for term in self.terms if term.key not in PLATFORM_FACTS), facts)


def rollouts_for(facts: Facts, standing: Iterable[Standing], newer_than: int) -> list[int]:
    """Choose the newest finished rollout that selects the device, so that it has a model now, and any later ones under
    way.
    """
    chosen = []
    for rollout in sorted(standing, key=lambda rollout: -rollout.id):
        if rollout.id > newer_than and matches(rollout.terms, facts):
            chosen.append(rollout.id)
            if rollout.finished:
                break
    return chosen


def is_covered(old: Standing, standing: Iterable[Standing]) -> bool:
    """Say whether a later rollout selects every device that this one could."""
    return any(new.id > old.id and new.finished and set(new.terms) <= set(old.terms) for new in standing)
