"""The gate on accuracy: at the start of a rollout, and in what a device is told to score."""

import math
from collections.abc import Iterator, Mapping, Sequence

from sqlmodel import Session

from jetfleet_protocol.quality import Scoring, worst_drop
from jetfleet_protocol.wording import some
from jetfleet_server.core.errors import Conflict
from jetfleet_server.models.scores import current_set, evaluation_of, not_scored
from jetfleet_server.schemas.accuracy import Evaluation
from jetfleet_server.store.tables.models import ModelVersion


def accuracy_drops(
    session: Session, version: ModelVersion, replaced: Mapping[int, Sequence[str]], max_drop: float
) -> Iterator[Conflict]:
    """Refuse a version that scores lower than one that it would replace. `replaced` gives the devices of each."""
    if max_drop >= 1 or not (test_set := current_set(session, version.name)):
        return
    new, reference = evaluation_of(session, test_set, version.id), f"{version.name}:{version.version}"
    for other in (session.get_one(ModelVersion, number) for number in replaced if number != version.id):
        old = evaluation_of(session, test_set, other.id)
        if not (old and new):
            unscored = not_scored(other if new else version)
            yield Conflict(unscored.cause, f"{unscored.remedy} To go on regardless, add --max-accuracy-drop 100%.")
            continue
        drop, figure = worst_drop(old.figures, new.figures, {})
        if drop > max_drop and new.loads:
            yield Conflict(
                f"{reference} has a {figure} of {new.figures.get(figure, 0):.1%} on the test set, and "
                f"{other.name}:{other.version}, which serves on {some(replaced[other.id])}, has "
                f"{old.figures[figure]:.1%}. {new.problem}".strip(),
                f"`jetfleet model compare {other.name}:{other.version} {reference}` shows what got worse. "
                * bool(new.figures)
                + f"To go on regardless, add --max-accuracy-drop {math.ceil(100 * drop)}%.",
            )


def scoring_for(session: Session, version_id: int, replaced_id: int | None, max_drop: float) -> Scoring | None:
    test_set = current_set(session, session.get_one(ModelVersion, version_id).name)
    if not (test_set and (new := evaluation_of(session, test_set, version_id)) and (new.figures or not new.loads)):
        return None
    facts = test_set.facts()
    scoring = Scoring(
        part=facts.part, pictures=facts.part_pictures, classes=facts.classes, kinds=facts.kinds, max_drop=max_drop
    )
    if not (replaced_id and (old := evaluation_of(session, test_set, replaced_id))):
        return scoring
    shift = {name: _beyond_part(new, name) - _beyond_part(old, name) for name in new.figures if name in old.figures}
    return scoring.model_copy(update={"replaces": session.get_one(ModelVersion, replaced_id).digest, "shift": shift})


def _beyond_part(evaluation: Evaluation, name: str) -> float:
    return evaluation.figures[name] - evaluation.part_figures.get(name, 0)
