"""Find and store a model's test set, and its versions' scores on it."""

from collections.abc import Container

from sqlmodel import Session, col, delete, select

from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.manifest import File, Manifest
from jetfleet_protocol.messages import SHORT
from jetfleet_server.core.errors import Conflict
from jetfleet_server.intake.workspace import ScoringJob, ScoringOutcome
from jetfleet_server.models.storage import list_versions
from jetfleet_server.schemas.accuracy import AccuracyView, Evaluation, SetFacts, SetUpload
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.devices import ENROLLED, Device
from jetfleet_server.store.tables.models import ModelFile, ModelVersion, PictureScores, Score, TestSet
from jetfleet_server.store.tables.rollouts import Assignment


def current_set(session: Session, model: str) -> TestSet | None:
    return session.exec(select(TestSet).where(TestSet.model == model, TestSet.current)).first()


def require_set(session: Session, model: str) -> TestSet:
    if test_set := current_set(session, model):
        return test_set
    raise Conflict(f"{model} has no test set.", f"Give it one with `jetfleet model score {model} --test-set DIR`.")


def not_scored(version: ModelVersion) -> Conflict:
    reference = f"{version.name}:{version.version}"
    return Conflict(
        f"{reference} has no score on the model's present test set.", f"Run `jetfleet model score {reference}`."
    )


def models_with_sets(session: Session) -> set[str]:
    return set(session.exec(select(TestSet.model)))


def evaluation_of(session: Session, test_set: TestSet, version_id: int) -> Evaluation | None:
    return score.evaluation() if (score := session.get(Score, (test_set.id, version_id))) else None


def set_digest(facts: SetFacts) -> str:
    return digest_of(facts.file.sha256, facts.classes)[:SHORT]


def accuracy_view(session: Session, version: ModelVersion) -> AccuracyView | None:
    if not (
        (test_set := current_set(session, version.name)) and (found := evaluation_of(session, test_set, version.id))
    ):
        return None
    facts = test_set.facts()
    return AccuracyView(
        **dict(found), test_set=set_digest(facts), pictures=facts.pictures, part_pictures=facts.part_pictures
    )


def scoring_job(session: Session, files: Files, manifest: Manifest, upload: SetUpload | None) -> ScoringJob | None:
    """Say what must be scored: this version, and those that it may be compared with. None is nothing."""
    test_set = _stored(session, manifest.name, upload) if upload else current_set(session, manifest.name)
    if not (upload or test_set):
        return None
    facts = test_set.facts() if test_set else None
    if upload and facts and not (files.has(facts.file.sha256) and files.has(facts.part.sha256)):
        upload, test_set, facts = upload.model_copy(update={"classes": facts.classes}), None, None  # store it again
    versions = [version for version in list_versions(session, manifest.name) if version.has_files]
    scored = {version.digest for version in versions if test_set and evaluation_of(session, test_set, version.id)}
    assigned = set(session.exec(select(Assignment.version_id).where(Assignment.model == manifest.name).distinct()))
    serving = {own.get(manifest.name) for own in session.exec(select(Device.serving).where(ENROLLED))}
    assigned |= {version.id for version in versions if version.version in serving}
    others = [version for version in versions if version.digest != manifest.digest]
    rivals = [v.manifest() for v in others if v.digest not in scored and (v.id in assigned or v is others[-1])]
    manifests = [manifest] * (manifest.digest not in scored or bool(upload and not (test_set and test_set.current)))
    if not manifests + rivals:
        return None
    given = upload if manifests else None
    return ScoringJob(manifests=(*manifests, *rivals), upload=given, facts=facts)


def store_scores(session: Session, model: str, outcome: ScoringOutcome) -> None:
    """Make the set the model's own, and store the scores on it."""
    assert outcome.facts
    sets = session.exec(select(TestSet).where(TestSet.model == model)).all()
    same = next((each for each in sets if set_digest(each.facts()) == set_digest(outcome.facts)), None)
    session.add(test_set := same or TestSet(model=model, facts_json=outcome.facts.model_dump_json()))
    for each in (*sets, test_set):
        each.current = each is test_set
    session.flush()
    for version in list_versions(session, model):
        if found := outcome.scores.get(version.digest):
            key = {"test_set_id": test_set.id, "version_id": version.id}
            session.merge(Score(**key, evaluation_json=found[0].model_dump_json()))
            session.merge(PictureScores(**key, scores=found[1]))
        if found or evaluation_of(session, test_set, version.id):  # so that its devices may fetch the part
            session.merge(ModelFile(sha256=outcome.facts.part.sha256, version_id=version.id))


def set_files(session: Session, but: Container[int] = ()) -> dict[str, File]:
    sets = (each.facts() for each in session.exec(select(TestSet)) if each.id not in but)
    return {file.sha256: file for facts in sets for file in (facts.file, facts.part)}


def drop_scores(session: Session, versions: list[int], sets: list[int]) -> None:
    for table in (Score, PictureScores):
        session.exec(delete(table).where(col(table.version_id).in_(versions) | col(table.test_set_id).in_(sets)))
    session.exec(delete(TestSet).where(col(TestSet.id).in_(sets)))


def _stored(session: Session, model: str, upload: SetUpload) -> TestSet | None:
    """A set that only numbers its classes keeps the names that it got first, or reordered labels would pass."""
    for test_set in session.exec(select(TestSet).where(TestSet.model == model).order_by(col(TestSet.id).desc())):
        if (facts := test_set.facts()).file.sha256 == upload.file.sha256 and upload.classes in (None, facts.classes):
            return test_set
    return None
