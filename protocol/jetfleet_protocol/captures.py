"""A frame that a device has kept for the next training run."""

from typing import Annotated

from pydantic import Field, model_validator

from jetfleet_client.vision.geometry import MAX_PIXELS
from jetfleet_client.vision.masks import runs_in
from jetfleet_protocol.names import Name
from jetfleet_protocol.status import Bounded
from jetfleet_protocol.telemetry import Count, Word

CAPTURE = "capture"  # the kind of its record
IN_BAND, DISAGREEMENT = "score", "disagreement"
MAX_JPEG_BYTES = 150_000

Figure = Annotated[float, Field(gt=-1e6, lt=1e6)]


class Mask(Bounded):
    size: tuple[Annotated[int, Field(gt=0, lt=1 << 16)], Annotated[int, Field(gt=0, lt=1 << 16)]]
    counts: str = Field(max_length=200_000, pattern=r"^([P-o]{0,7}[0-O])*$")

    @model_validator(mode="after")
    def _whole(self) -> "Mask":
        runs = runs_in(self.counts)
        if min(runs, default=0) < 0 or not sum(runs) == self.size[0] * self.size[1] <= MAX_PIXELS:
            raise ValueError("its runs do not fill it")
        return self


class Prediction(Bounded):
    label: str
    score: Figure
    box: tuple[Figure, Figure, Figure, Figure] | None = None
    keypoints: tuple[tuple[Figure, Figure, Figure], ...] | None = None
    corners: tuple[tuple[Figure, Figure], ...] | None = None
    mask: Mask | None = None
    output: str | None = None


class Captured(Bounded):
    """The predictions are the active version's, in the pixels of the whole frame. The picture may be smaller."""

    model: Name
    version: Count
    reason: Word
    width: int = Field(gt=0, lt=1 << 16)
    height: int = Field(gt=0, lt=1 << 16)
    predictions: tuple[Prediction, ...]
