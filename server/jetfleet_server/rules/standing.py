"""Which rollouts a device belongs in, when it enrols or changes after they were started."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jetfleet_server.rules.selection import PLATFORM_FACTS, Facts, Term, matches


class Standing(NamedTuple):
    id: int
    terms: Sequence[Term]
    finished: bool

    def keeps(self, facts: Facts) -> bool:
        """A new label can move a device to an older rollout. An upgrade must never do that."""
        return matches((term for term in self.terms if term.key not in PLATFORM_FACTS), facts)


def rollouts_for(facts: Facts, standing: Iterable[Standing], newer_than: int) -> list[int]:
    """The newest finished one that selects it, so that it has a model now, and any after that still under way."""
    chosen = []
    for rollout in sorted(standing, key=lambda rollout: -rollout.id):
        if rollout.id > newer_than and matches(rollout.terms, facts):
            chosen.append(rollout.id)
            if rollout.finished:
                break
    return chosen


def is_covered(old: Standing, standing: Iterable[Standing]) -> bool:
    """Whether a later one selects every device that this could."""
    return any(new.id > old.id and new.finished and set(new.terms) <= set(old.terms) for new in standing)
