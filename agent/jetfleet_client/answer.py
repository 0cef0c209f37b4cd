"""What `predict` returns, and how a model's outputs become it."""

from typing import Any, Container, Dict, List, Optional, Sequence, Tuple

import numpy as np

from jetfleet_client import wire
from jetfleet_client.errors import InferenceError
from jetfleet_client.frames import checked_frame
from jetfleet_client.vision.decoder import Found, OutputMismatch
from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.preprocessing import to_rgb
from jetfleet_client.vision.settings import Arrays, Table, Task
from jetfleet_client.vision.tables import from_kernel
from jetfleet_client.vision.tasks import decode_batch, decode_picture

BAD_ANSWER = "bad_answer"


class Answer:
    """The predictions for one frame, best first, in the frame's own pixels.

    `scores`, `classes` and `labels` have one entry for each. `boxes` is N x 4, as x1, y1, x2, y2. It is None where the
    task has no boxes, as are `masks`, `keypoints` and `corners`. `before_ms`, `latency_ms` and `after_ms` are the time
    before the engine, in it and after it.
    """

    def __init__(
        self,
        found: Found,
        names: Sequence[str],
        model: str,
        header: wire.Header,
        times_ms: Tuple[float, float, float],
        outputs: wire.Layout,
    ) -> None:
        self.scores, self.classes, self.labels, self.boxes = (
            found.scores,
            found.classes,
            found.labels(names),
            found.boxes,
        )
        self.keypoints, self.corners, self.outputs = found.keypoints, found.corners, found.outputs
        self._masks = None
        self.model, self.version, self.engine = model, header["version"], header["engine"]
        self.before_ms, self.latency_ms, self.after_ms = times_ms
        self.output_layout = outputs
        self._found, self._names = found, names

    @property
    def masks(self) -> Any:
        """N x H x W booleans in the frame's size, which are made when they are first read."""
        if self._masks is None and self._found.masks:
            self._masks = self._found.masks.dense()
        return self._masks

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        shown = ", ".join("{} {:.2f}".format(*pair) for pair in zip(self.labels[:5], self.scores))
        return "<Answer of {}:{} with {}>".format(
            self.model, self.version, shown + ", ..." * (len(self) > 5) or "nothing"
        )

    def to_dict(self) -> Dict[str, Any]:
        """Return the answer in plain values that JSON can hold, as `jetfleet infer --json` gives them."""
        return {"model": self.model, "version": self.version, "predictions": self._found.predictions(self._names)}

    def draw(self, frame: Any, color: str = "bgr") -> Any:
        """Return a copy of the frame with the predictions on it: RGB for an RGB or RGBA frame, and otherwise BGR."""
        try:
            from jetfleet_client.vision.drawing import draw
        except ImportError:
            raise ImportError("Drawing needs Pillow. Run `pip install pillow`, or `apt install python3-pil`.") from None
        frame, color = checked_frame(frame, color)
        drawn = np.asarray(draw(to_rgb(frame, color), self._found.predictions(self._names)))
        return np.array(drawn if color.startswith("rgb") else drawn[..., ::-1], order="C")


def decode(
    task: Task,
    outputs: Arrays,
    infinite: Optional[Container[str]],
    placement: Optional[Placement],
    table: Optional[Table] = None,
    size: Optional[Size] = None,
) -> List[Found]:
    """Decode the answer for one picture, or with no placement for each item of a batch of this size.

    `infinite` names the outputs in which the reference has infinities too; None means any.
    """
    rows, outputs = None, dict(outputs)
    if table and wire.CANDIDATES in outputs:
        written = outputs.pop(wire.CANDIDATES)
        _require_finite(table.output, written[0, 1:2], None)
        rows = from_kernel(written, table)
    for name, array in outputs.items():
        _require_finite(name, array, infinite)
    try:
        return [decode_picture(task, outputs, placement, rows)] if placement else decode_batch(task, outputs, size)
    except OutputMismatch as mismatch:
        raise InferenceError(
            "The model's answer is not what {} gives, which is {}. Push a version with samples like this input, "
            "so that the check covers it.".format(task.kind, mismatch),
            BAD_ANSWER,
        ) from None


def _require_finite(name: str, array: Any, infinite: Optional[Container[str]]) -> None:
    if np.isnan(array).any() if infinite is None or name in infinite else not np.isfinite(array).all():
        raise InferenceError(
            "The model answered NaN or infinity in output {!r}. Check the input. If it is sound, the model overflows "
            "on it: push a version with samples like it.".format(name),
            BAD_ANSWER,
        )
