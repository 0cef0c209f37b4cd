"""Score versions on a test set: `python -m jetfleet_server.intake.scoring FOLDER`."""

import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.scoring.accuracy import CLASSES, Scorer, class_numbers
from jetfleet_protocol.scoring.shapes import kinds_of
from jetfleet_protocol.storage import link_or_copy
from jetfleet_protocol.testsets import MAX_PICTURES, read_pictures, write_picture
from jetfleet_protocol.textfiles import describe
from jetfleet_protocol.wording import some
from jetfleet_server.intake.reference import CannotLoad, open_session, run_session
from jetfleet_server.intake.workspace import ScoringJob, ScoringOutcome, Workspace
from jetfleet_server.schemas.accuracy import Evaluation, ScoringProgress, SetFacts, SetUpload

MAX_PART_PICTURES = 500
MAX_PART_BYTES = 64 << 20
PROGRESS_INTERVAL_S = 0.2


class Scoring:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._job = workspace, ScoringJob.model_validate_json(workspace.job.read_bytes())
        self._names: list[str] = []
        self._done, self._shown_at = 0, 0.0

    def outcome(self) -> ScoringOutcome:
        job, scores = self._job, {}
        facts = job.facts or self._survey(job.upload, self._labels(job.manifests[0]))
        self._names = [picture.name for picture, _ in read_pictures(self._workspace.path(facts.file))]
        if job.upload:
            _require_suited(job.manifests[0], self._labels(job.manifests[0]), facts, job.upload)
        for manifest in job.manifests:
            try:
                scores[manifest.digest] = self._score(manifest, facts)
            except CannotLoad:
                problem = "ONNX Runtime cannot load it, so only devices can score it."
                scores[manifest.digest] = Evaluation(problem=problem, loads=False), {}
            except JetfleetError as error:
                if job.upload and manifest is job.manifests[0]:
                    raise
                scores[manifest.digest] = Evaluation(problem=error.cause), {}
        return ScoringOutcome(facts=facts, scores=scores)

    def _survey(self, upload: SetUpload | None, labels: Sequence[str]) -> SetFacts:
        """Check a new set, and write the part that devices score."""
        assert upload
        count, in_part, used, kinds = 0, 0, set(), None
        with (part := self._workspace.root / "test-set").open("wb") as file:
            for count, (picture, content) in enumerate(read_pictures(self._workspace.path(upload.file)), 1):
                if count == in_part + 1 <= MAX_PART_PICTURES and (not in_part or file.tell() < MAX_PART_BYTES):
                    write_picture(file, picture, content)
                    in_part += 1
                used |= {each.label for each in picture.annotations}
                for own in (kinds_of(each) or {CLASSES} for each in picture.annotations):
                    kinds = own if kinds is None else kinds & own
        if not (kinds and count <= MAX_PICTURES):
            raise JetfleetError(
                "The test set has no labels of one kind, or too many pictures.", "Push it with jetfleet."
            )
        classes = upload.classes or tuple(labels) or tuple(map(str, range(max(used) + 1)))
        if (highest := max(used)) >= len(classes):
            raise JetfleetError(
                f"{_place(upload, highest)} has the class {highest}, and the model has only {len(classes)} labels.",
                "Number the classes from 0, in the model's order, or name them in a data.yaml.",
            )
        return SetFacts(
            file=upload.file,
            pictures=count,
            part=self._workspace.add(part),
            part_pictures=in_part,
            classes=classes,
            used=tuple(sorted(used)),
            kinds=tuple(sorted(kinds)),
        )

    def _score(self, manifest: Manifest, facts: SetFacts) -> tuple[Evaluation, dict[str, float]]:
        _require_task(manifest)
        labels, folder = self._labels(manifest), self._workspace.root / "scored" / manifest.digest
        for file in manifest.original.files:
            link_or_copy(self._workspace.path(file), folder / file.name)
        path = folder / manifest.original.files[0].name
        infer = partial(run_session, open_session(path), path, source="the test set")
        scorer, pictures, on_part = Scorer(manifest, labels, facts.classes, set(facts.kinds)), {}, dict[str, float]()
        for number, score in enumerate(scorer.run(self._workspace.path(facts.file), infer)):
            pictures[self._names[number]] = round(float(score), 2)
            on_part = scorer.figures() if number + 1 == facts.part_pictures else on_part
            self._advance(facts)
        lacking = [facts.classes[label] for label in _unknown(labels, facts)]
        problem = f"It lacks the test set's {some(lacking)}, and scores 0 on each." if lacking else ""
        found = Evaluation(figures=scorer.figures(), part_figures=on_part, classes=scorer.by_class(), problem=problem)
        return found, pictures

    def _labels(self, manifest: Manifest) -> list[str]:
        return (
            self._workspace.path(manifest.task.labels).read_text("utf-8").splitlines() if manifest.task.labels else []
        )

    def _advance(self, facts: SetFacts) -> None:
        self._done += 1
        if time.monotonic() - self._shown_at > PROGRESS_INTERVAL_S:
            self._shown_at, manifests = time.monotonic(), self._job.manifests
            progress = ScoringProgress(model=manifests[0].name, done=self._done, total=facts.pictures * len(manifests))
            (draft := self._workspace.progress.with_suffix(".new")).write_text(progress.model_dump_json())
            draft.replace(self._workspace.progress)


def _require_task(manifest: Manifest) -> None:
    if manifest.task.kind == RAW or not manifest.task.preprocessing:
        raise JetfleetError("It has no task that takes pictures, so it cannot be scored.", "Push it with --task.")


def _require_suited(manifest: Manifest, labels: Sequence[str], facts: SetFacts, upload: SetUpload) -> None:
    _require_task(manifest)
    if unknown := _unknown(labels, facts):
        others = f", as are {some([facts.classes[label] for label in unknown[1:]])}" if unknown[1:] else ""
        raise JetfleetError(
            f"{_place(upload, unknown[0])} has the class {facts.classes[unknown[0]]!r}, "
            f"which is unknown to the model{others}.",
            f"Rename it or take it out. The model has {some(labels, 10)}." if labels else "Give the model --labels.",
        )


def _unknown(labels: Sequence[str], facts: SetFacts) -> list[int]:
    """Find the set's classes that no label stands for. A model without labels has its numbers."""
    number_of = class_numbers(facts.classes)
    known = set(map(number_of, labels or [name for name in facts.classes if name.isdecimal()]))
    return [label for label in facts.used if number_of(facts.classes[label]) not in known]


def _place(upload: SetUpload, label: int) -> str:
    return upload.first_uses.get(label, "The test set")


def score(workspace: Workspace) -> ScoringOutcome:
    try:
        return Scoring(workspace).outcome()
    except JetfleetError as error:
        return ScoringOutcome(cause=error.cause, remedy=error.remedy)
    except ValidationError as error:
        return ScoringOutcome(cause=f"The test set's file is malformed: {describe(error)}.", remedy="Push it again.")


if __name__ == "__main__":
    WORKSPACE = Workspace(Path(sys.argv[1]))
    WORKSPACE.outcome.write_text(score(WORKSPACE).model_dump_json())
