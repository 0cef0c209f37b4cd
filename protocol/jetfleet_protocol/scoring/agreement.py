"""Compare two versions' answers to one request. Classes are matched by name."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jetfleet_client.vision.decoder import Found
from jetfleet_client.vision.settings import Decoding
from jetfleet_protocol import measures
from jetfleet_protocol.scoring import shapes
from jetfleet_protocol.scoring.accuracy import plain_name
from jetfleet_protocol.tensors import Tensors

LEAST_LIKENESS = 0.5
# A box that only just reaches its threshold comes and goes with any retraining, so its absence is no disagreement.
SCORE_MARGIN = 0.1
CLOSE_TENSORS = 0.1  # relative L2 distance; for whole numbers, the share that may differ


class Side(NamedTuple):
    found: Found
    labels: Sequence[str]
    decoding: Decoding

    @property
    def names(self) -> list[str]:
        return list(map(plain_name, self.found.labels(self.labels)))


class Agreement:
    """What was compared, and how much of it agreed, by class. An output's name stands for the class of a tensor."""

    def __init__(self) -> None:
        self.agreed, self.compared = Counter[str](), Counter[str]()

    def add(self, name: str, agreed: int, compared: int = 1) -> None:
        self.agreed[name] += agreed
        self.compared[name] += compared

    def add_tensors(self, active: Tensors, shadow: Tensors) -> None:
        for name, wanted in active.items():
            if (got := shadow.get(name)) is None or got.shape != wanted.shape:
                self.add(name, False)
            elif wanted.dtype.kind == "f":
                finite = np.isfinite(wanted)
                distance = measures.relative(*(array[finite].astype(np.float64) for array in (wanted, got)))
                self.add(name, distance <= CLOSE_TENSORS)
            else:
                self.add(name, measures.unequal(wanted, got).wrong <= CLOSE_TENSORS * wanted.size)

    def add_predictions(self, active: Side, shadow: Side) -> None:
        if active.found.boxes is not None and shadow.found.boxes is not None:
            self._add_boxes(active, shadow)
        elif active.found.masks and shadow.found.masks and active.found.boxes is shadow.found.boxes:
            self._add_pixels(active, shadow)
        else:
            ours, theirs = (side.names if side.found.outputs else side.names[:1] for side in (active, shadow))
            for name in ours or theirs:
                self.add(name, name in ours and name in theirs)

    def _add_boxes(self, active: Side, shadow: Side) -> None:
        """Each box counts once, so a matched pair counts twice. Masks, keypoints and angles must match too."""
        kind = [each for each in shapes.kinds_in(active.found) if each in shapes.kinds_in(shadow.found)][-1]
        likeness = shapes.likeness(shapes.predicted(shadow.found, kind), shapes.predicted(active.found, kind))
        likeness *= np.array(shadow.names, str)[:, None] == np.array(active.names, str)
        pairs = {}
        for row in np.flatnonzero((likeness >= LEAST_LIKENESS).any(axis=1)):
            if likeness[row, column := likeness[row].argmax()] >= LEAST_LIKENESS:
                pairs[int(row)], likeness[:, column] = int(column), 0
        for side, matched in ((shadow, set(pairs)), (active, set(pairs.values()))):
            for place, (name, score, index) in enumerate(zip(side.names, *side.found[:2], strict=True)):
                threshold = side.decoding.threshold_for(index)
                if place in matched or score >= threshold + min(SCORE_MARGIN, (1 - threshold) / 2):
                    self.add(name, place in matched)

    def _add_pixels(self, active: Side, shadow: Side) -> None:
        """Each class of a picture counts as a hundred times its IoU, so that the background does not drown the rest."""
        ours, theirs = (
            {
                name: shapes.Shape(np.zeros(4), region)
                for name, region in zip(s.names, s.found.masks.regions, strict=True)
            }
            for s in (active, shadow)
            if s.found.masks
        )
        for name in ours.keys() | theirs.keys():
            both = name in ours and name in theirs
            self.add(name, round(100 * shapes.likeness([ours[name]], [theirs[name]])[0, 0]) if both else 0, 100)
