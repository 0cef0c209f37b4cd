"""Requests, answers and stored values about test sets, and versions' scores on them."""

from typing import Annotated

from pydantic import Field, StringConstraints

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import File
from jetfleet_protocol.textfiles import Settings

MAX_CLASSES = 100_000
Text = Annotated[str, StringConstraints(max_length=1000)]


class SetUpload(Settings):
    """An uploaded file in the form of `jetfleet_protocol.testsets`, with the names of its classes."""

    file: File
    classes: tuple[Text, ...] | None = Field(default=None, max_length=MAX_CLASSES)  # None takes the version's labels
    first_uses: dict[int, Text] = Field(default_factory=dict, max_length=MAX_CLASSES)  # by class, for messages


class ScoringRequest(Settings):
    test_set: SetUpload | None = None


class SetFacts(Value):
    file: File
    pictures: int
    part: File  # its first pictures, which devices score
    part_pictures: int
    classes: tuple[str, ...]
    used: tuple[int, ...]  # the classes that occur
    kinds: tuple[str, ...]  # of shape, which all of its labels have


class Evaluation(Value):
    """How one version's ONNX file does on one set. Figures are from 0 to 1."""

    figures: dict[str, float] = Field(default_factory=dict)
    part_figures: dict[str, float] = Field(default_factory=dict)
    classes: dict[str, dict[str, float]] = Field(default_factory=dict)
    problem: str = ""
    loads: bool = True  # if not, only devices can score it


class AccuracyView(Evaluation):
    test_set: str  # the start of its digest
    pictures: int
    part_pictures: int


class ScoringProgress(Value):
    model: str = ""
    done: int = 0
    total: int = 0


class Change(Value):
    name: str
    before: float
    after: float


class ComparisonView(Value):
    before: str
    after: str
    test_set: str
    pictures: int
    figures: list[Change]
    by: str  # the figure by which classes are compared
    classes: list[Change]  # the one that fell most comes first
    worse_pictures: list[Change]  # likewise
    better_pictures: int
