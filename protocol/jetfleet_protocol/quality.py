"""How good a version is: its accuracy on a test set, and its agreement with the version before it on live frames."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, StringConstraints

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import File
from jetfleet_protocol.telemetry import Amount, Count, Word
from jetfleet_protocol.wording import counted, rounded

# The verdicts on a shadow. A device that serves no version to compare with is `alone`.
AGREES, INCONCLUSIVE, ALONE, DISAGREES, CRASHED = "agrees", "inconclusive", "alone", "disagrees", "crashed"
MAX_SHADOW_CLASSES = 100
MAX_CLASS_CHARS = 100

Figures = Annotated[dict[Word, Amount], Field(max_length=16)]  # from 0 to 1, by names such as top-1 and mAP50-95


class Scoring(Value):
    """Tells a device to score its engine on a part of the test set before it switches."""

    part: File
    pictures: int
    classes: tuple[str, ...]
    kinds: tuple[str, ...]  # of the set's labels
    max_drop: float
    # A part is a noisy measure of two models. So only what each engine loses against its ONNX file is taken from it,
    # and this adds how much better the new file is than `replaces` on the whole set than on the part.
    replaces: str | None = None
    shift: dict[str, float] = Field(default_factory=dict)


class Shadowing(Value):
    seconds: float
    min_agreement: float
    min_frames: int


class ShadowReport(Value):
    """How a version has answered beside the active one. `scoring/agreement.py` says what is counted."""

    seconds: Amount = 0
    frames: Count = 0  # those in which either version found something
    agreed: Amount = 0
    compared: Amount = 0
    classes: dict[Annotated[str, StringConstraints(max_length=MAX_CLASS_CHARS)], tuple[Amount, Amount]] = Field(
        default_factory=dict, max_length=MAX_SHADOW_CLASSES
    )  # agreed and compared
    active_ms: Amount | None = None
    shadow_ms: Amount | None = None
    verdict: Word | None = None  # None while it runs
    problem: Annotated[str, StringConstraints(max_length=2000)] = ""

    @property
    def agreement(self) -> float:
        return self.agreed / self.compared if self.compared else 0

    def worst_classes(self, count: int = 3) -> str:
        """Name the classes with the most disagreements."""
        order = sorted(self.classes.items(), key=lambda item: item[1][0] - item[1][1])[:count]
        return ", ".join(f"{name} {agreed / of:.0%}" for name, (agreed, of) in order if agreed < of)

    def __str__(self) -> str:
        if not self.frames:
            return self.problem or "no frames yet"
        worst = f" ({classes})" if (classes := self.worst_classes()) else ""
        before, after = self.active_ms, self.shadow_ms
        times = f", {rounded(before)} to {rounded(after)} ms" if before and after else ""
        return f"{self.agreement:.1%} agreement on {self.frames:,} frame{'s' * (self.frames > 1)}{worst}{times}"


def concluded(report: ShadowReport, shadowing: Shadowing) -> ShadowReport:
    """Give the report its verdict, once its time is over."""
    if report.verdict or report.seconds < shadowing.seconds:
        return report
    if report.frames < shadowing.min_frames:
        verdict = INCONCLUSIVE
        frames = counted(report.frames, "frame")
        problem = f"Only {frames} held anything to compare, and --min-frames is {shadowing.min_frames}."
    elif report.agreement < shadowing.min_agreement:
        verdict = DISAGREES
        problem = f"In shadow it had {report}, and --min-agreement is {shadowing.min_agreement * 100:g}%."
    else:
        verdict, problem = AGREES, ""
    return report.model_copy(update={"verdict": verdict, "problem": problem})


def gated(figures: Mapping[str, float]) -> dict[str, float]:
    """Choose the figures that the gate judges. mAP50 is a part of mAP50-95."""
    return {name: value for name, value in figures.items() if not name.endswith("mAP50")}


def worst_drop(old: Mapping[str, float], new: Mapping[str, float], shift: Mapping[str, float]) -> tuple[float, str]:
    """Return the largest fall of a gated figure, and its name. A figure that the new version lacks counts as 0."""
    drops = ((round(value - new.get(name, 0) - shift.get(name, 0), 6), name) for name, value in gated(old).items())
    return max(drops, default=(0, ""))


def figures_text(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.1%}" for name, value in figures.items())
