"""A version's task as plain values. The manifest has the same fields, and leaves out those at their defaults."""

from typing import Any, Dict, Mapping, NamedTuple, Optional, Sequence

Array = Any
Arrays = Dict[str, Array]

LEAST_SCORE = 1e-6  # a row of zeros is padding, whatever the threshold


class Preprocessing(NamedTuple):
    width: int
    height: int
    resize: str = "stretch"
    filter: str = "pillow"
    pad: int = 0
    layout: str = "nchw"
    color: str = "rgb"
    scale: float = 1.0
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    truncate: bool = False
    crop_share: float = 1.0


class BoxLimits(NamedTuple):
    min_width: float = 0
    min_height: float = 0
    max_width: float = 0
    max_height: float = 0
    top: float = 0
    bottom: float = 0
    clip: bool = False


class Decoding(NamedTuple):
    activation: str = "none"
    threshold: float = 0
    class_thresholds: Mapping[int, float] = {}
    overlap: float = 0.45
    max_results: int = 5
    max_per_class: Optional[int] = None
    box_limits: Optional[BoxLimits] = None
    class_box_limits: Mapping[int, BoxLimits] = {}
    keypoints: Sequence[int] = (17, 3)
    heads: Mapping[str, str] = {}

    def threshold_for(self, index: int) -> float:
        return self.class_thresholds.get(index, self.threshold)

    @property
    def lowest_threshold(self) -> float:
        return min([self.threshold, *self.class_thresholds.values()])


class Task(NamedTuple):
    kind: str = "raw"
    preprocessing: Optional[Preprocessing] = None
    decoding: Decoding = Decoding()

    def with_threshold(self, threshold: Optional[float]) -> "Task":
        """Give every class this threshold. A class that the version turns off, by a threshold over 1, stays off."""
        if threshold is None:
            return self
        decoding = self.decoding
        own = {index: value if value > 1 else threshold for index, value in decoding.class_thresholds.items()}
        others = decoding.threshold if decoding.threshold > 1 else threshold
        return self._replace(decoding=decoding._replace(threshold=others, class_thresholds=own))


class Table(NamedTuple):
    """Where the scores lie in an output that has a row for each cell of the picture."""

    output: str
    transposed: bool  # the output is columns by rows
    first_score: int
    end_score: int
    objectness: bool = False  # the column before the scores multiplies them


def task_from(fields: Mapping[str, Any]) -> Task:
    """Read a task from its JSON. A field that this release does not know raises TypeError."""
    preprocessing, decoding = fields.get("preprocessing"), Decoding(**fields.get("decoding", {}))
    limits: Any = decoding.box_limits
    class_limits: Any = decoding.class_box_limits
    decoding = decoding._replace(
        class_thresholds={int(index): value for index, value in decoding.class_thresholds.items()},
        box_limits=None if limits is None else BoxLimits(**limits),
        class_box_limits={int(index): BoxLimits(**own) for index, own in class_limits.items()},
    )
    return Task(**fields)._replace(
        preprocessing=Preprocessing(**preprocessing) if preprocessing else None, decoding=decoding
    )
