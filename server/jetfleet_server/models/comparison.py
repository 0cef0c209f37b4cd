"""Set two versions' scores on the model's test set side by side."""

from collections.abc import Mapping

from sqlmodel import Session

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.quality import gated
from jetfleet_server.core.errors import Conflict
from jetfleet_server.models.scores import evaluation_of, not_scored, require_set, set_digest
from jetfleet_server.models.storage import find_version
from jetfleet_server.schemas.accuracy import Change, ComparisonView, Evaluation
from jetfleet_server.store.tables.models import ModelVersion, PictureScores, TestSet


def compare_versions(session: Session, before: str, after: str) -> ComparisonView:
    pair = find_version(session, before), find_version(session, after)
    sets = [require_set(session, version.name) for version in pair]
    if len({set_digest(each.facts()) for each in sets}) > 1:
        raise Conflict(
            f"{pair[0].name} and {pair[1].name} have different test sets, so their scores cannot be compared.",
            "Give both the same one with `jetfleet model score NAME --test-set DIR`.",
        )
    old, new = (_scored(session, *each) for each in zip(sets, pair, strict=True))
    by = list(gated(old.figures))[-1]
    classes = ({name: own.get(by, 0) for name, own in each.classes.items()} for each in (old, new))
    pictures = _changes(*(session.get_one(PictureScores, (s.id, v.id)).scores for s, v in zip(sets, pair, strict=True)))
    return ComparisonView(
        before=f"{pair[0].name}:{pair[0].version}",
        after=f"{pair[1].name}:{pair[1].version}",
        test_set=set_digest(sets[0].facts()),
        pictures=len(pictures),
        figures=_changes(old.figures, new.figures),
        by=by,
        classes=_worst_first(_changes(*classes)),
        worse_pictures=_worst_first([change for change in pictures if change.after < change.before]),
        better_pictures=sum(change.after > change.before for change in pictures),
    )


def _scored(session: Session, test_set: TestSet, version: ModelVersion) -> Evaluation:
    if (found := evaluation_of(session, test_set, version.id)) is None:
        raise not_scored(version)
    if not found.figures:
        raise JetfleetError(f"{version.name}:{version.version} has no figures. {found.problem}")
    return found


def _changes(old: Mapping[str, float], new: Mapping[str, float]) -> list[Change]:
    return [Change(name=name, before=old.get(name, 0), after=new.get(name, 0)) for name in {**old, **new}]


def _worst_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (change.after - change.before, change.name))
