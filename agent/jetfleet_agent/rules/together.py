"""Make the models of one rollout switch in the same moment, and go back in the same moment."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from jetfleet_agent.rules import switching
from jetfleet_agent.rules.engines import Slot
from jetfleet_agent.rules.steps import Activate, Deactivate, Observed, Step, Wait, Work
from jetfleet_protocol.messages import Assignment
from jetfleet_protocol.status import FAILED, Failure


def reasons_to_revert(wanted: Mapping[str, Assignment], observed: Observed) -> dict[str, Failure]:
    """Say why each model must be given up, for its own fault or a partner's. One must have an earlier version."""
    slots, reasons = {name: slot for name, slot in observed.slots.items() if name in wanted}, {}
    own = {name: switching.reason_to_revert(slot, wanted[name], observed) for name, slot in slots.items()}
    for name, reason in own.items():
        group = [name, *_switched_with(name, slots)]
        if reason and any(slots[each].last_good for each in group):
            cause = f"It switched together with {slots[name].manifest.reference}. {reason.cause}"
            for each in group:
                reasons[each] = own[each] or reason.model_copy(update={"cause": cause})
    return reasons


def grouped(
    steps: Sequence[Step], wanted: Mapping[str, Assignment], unreadable: Set[str], observed: Observed
) -> list[Step]:
    """Join each switch with those of its partners, or let it wait until they are ready too."""
    switches = {
        name: step
        for step in steps
        if (name := _switched_by(step, observed)) and isinstance(step, Activate | Deactivate)
    }
    result: list[Step] = []
    joined: set[str] = set()
    for step in steps:
        if not (isinstance(step, Activate) and (name := _switched_by(step, observed))):
            result.append(step)
        elif name not in joined:
            partners = _partners(step, wanted, unreadable, observed)
            # Going back must not wait for ever for a partner that cannot.
            partners = [
                each for each in partners if not step.going_back or each in switches or _is_on_its_way(each, steps)
            ]
            if late := [each for each in partners if each not in switches]:
                result.append(Wait(step.manifest, "staged", f"Waiting for {', '.join(late)}, to switch together."))
                joined |= {each for each in partners if isinstance(switches.get(each), Deactivate)}
            else:
                result.append(replace(step, others=tuple(switches[each] for each in partners)))
                joined |= set(partners)
    return [step for step in result if not (isinstance(step, Deactivate) and step.name in joined)]


def _switched_with(name: str, slots: Mapping[str, Slot]) -> list[str]:
    return [other for other in slots[name].partners if other in slots and name in slots[other].partners]


def _switched_by(step: Step, observed: Observed) -> str | None:
    """Name the model whose version the step changes. A new engine for the same version changes none."""
    if isinstance(step, Activate):
        slot = observed.slots.get(step.manifest.name)
        return None if slot and slot.manifest.digest == step.manifest.digest else step.manifest.name
    return step.name if isinstance(step, Deactivate) else None


def _partners(step: Activate, wanted: Mapping[str, Assignment], unreadable: Set[str], observed: Observed) -> list[str]:
    """List the partners that have yet to switch, or to be removed."""
    name, slots = step.manifest.name, observed.slots
    if step.reversion:
        return _switched_with(name, slots)

    def must_change(other: str) -> bool:
        if other not in wanted:
            return other in slots
        serves_it = other in slots and slots[other].manifest.digest == wanted[other].manifest.digest
        return name in wanted[other].together and not serves_it

    return [other for other in wanted[name].together if other in unreadable or must_change(other)]


def _is_on_its_way(name: str, steps: Sequence[Step]) -> bool:
    own = (step for step in steps if isinstance(step, Work | Wait) and step.manifest.name == name)
    return any(not isinstance(step, Wait) or step.state != FAILED for step in own)
