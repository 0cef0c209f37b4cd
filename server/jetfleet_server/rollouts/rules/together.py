"""See a device's several models as one, so that one set of rules moves them all."""

from collections.abc import Sequence
from typing import NamedTuple

from jetfleet_protocol.gates import Gates, unfit
from jetfleet_protocol.quality import AGREES, ALONE, CRASHED, DISAGREES, INCONCLUSIVE
from jetfleet_protocol.status import FAILED, SERVING, ModelStatus
from jetfleet_server.rollouts.rules.members import AFTER_BUILD, AFTER_DOWNLOAD
from jetfleet_server.schemas.rollout_state import Observation

VERDICTS = (DISAGREES, CRASHED, None, INCONCLUSIVE, AGREES, ALONE)  # the one that decides comes first


class Seen(NamedTuple):
    digest: str
    observation: Observation


def as_one(gates: Gates, digest: str, parts: Sequence[Seen]) -> Observation:
    """Merge the models' observations. The status has `digest` only if the deciding model has its new version."""
    every = [part.observation for part in parts]
    if len(parts) == 1 and parts[0].digest == digest:
        return every[0]
    status = None
    if (place := deciding(gates, parts)) is not None and (status := every[place].status):
        statuses = [each.status for each in every if each.status]
        shadows = sorted((s.shadow for s in statuses if s.shadow), key=lambda report: _rank(report.verdict))
        shared = {
            "shadow": next(iter(shadows), None),
            "accuracy": next((s.accuracy for s in statuses if s.accuracy), None),
        }
        status = status.model_copy(update=shared | {"digest": digest if status.digest == parts[place].digest else ""})
    return every[0]._replace(
        status=status,
        online=all(each.online for each in every),
        owned=all(each.owned for each in every),
        restored=all(each.restored for each in every),
        has_model=any(each.has_model for each in every),
        outranked=any(each.outranked for each in every),
        pinned=any(each.pinned for each in every),
        engaged=any(each.engaged for each in every),
    )


def deciding(gates: Gates, parts: Sequence[Seen]) -> int | None:
    """Find the model that fares worst: one that has failed, else the one that has come least far."""
    statuses = [part.observation.status for part in parts]
    known = [
        (_standing(gates, part.digest, status), place)
        for place, (part, status) in enumerate(zip(parts, statuses, strict=True))
        if status
    ]
    return min(known)[1] if len(known) == len(parts) else None


def _standing(gates: Gates, digest: str, status: ModelStatus) -> tuple[int, int]:
    has_it, state = status.digest == digest, status.update.state if status.update else ""
    if has_it and unfit(gates, status.health, final=False):
        return 0, 0
    if not (has_it and status.state == SERVING):
        if state == FAILED:
            return 1, int(not status.reverted)
        return 2, (state in AFTER_DOWNLOAD) + (state in AFTER_BUILD) + (state in ("staged", "activating"))
    return (3, 0) if unfit(gates, status.health, final=True) else (4, status.health.requests if status.health else 0)


def _rank(verdict: str | None) -> int:
    return VERDICTS.index(verdict if verdict in VERDICTS else INCONCLUSIVE)
