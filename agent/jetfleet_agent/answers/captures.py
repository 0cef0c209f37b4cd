"""Keep chosen frames, as JPEGs in the outbox, for the next training run."""

import base64
import io
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from jetfleet_agent.answers.records import found_in, labels_of
from jetfleet_agent.answers.request_samples import RequestSamples, Sample
from jetfleet_agent.config import Config
from jetfleet_agent.rules.capturing import Spent, has_budget, in_band, last_day
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import MAX_BODY_BYTES, Outbox
from jetfleet_agent.state.slots import Slots
from jetfleet_client import InferenceError
from jetfleet_client.vision.decoder import Found
from jetfleet_client.vision.preprocessing import to_rgb
from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.captures import DISAGREEMENT, IN_BAND, MAX_JPEG_BYTES
from jetfleet_protocol.jobs import Capturing
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.storage import write_atomically
from jetfleet_protocol.tensors import Array

SPENT = TypeAdapter(list[Spent])
JPEG_QUALITY = 85
LEAST_JPEG_BYTES = 20_000
GRID = 32
LEAST_CHANGE, LEAST_CHANGED_SHARE = 16, 0.01  # a frame so like the last one teaches nothing new


class Captures:
    def __init__(
        self,
        layout: Layout,
        config: Config,
        slots: Slots,
        cache: Cache,
        outbox: Outbox,
        desired: Callable[[], Desired | None],
    ) -> None:
        self._path, self._config, self._desired = layout.captured, config, desired
        self._slots, self._cache, self._outbox = slots, cache, outbox
        self._samples, self._lock = RequestSamples(layout.root), threading.Lock()
        self._last: dict[str, Array] = {}
        self._spent: list[Spent] = []
        with suppress(OSError, ValidationError):
            self._spent = SPENT.validate_json(self._path.read_bytes())

    def collect(self) -> None:
        """Look at one request of each model whose frames are wanted now."""
        slots = self._slots.current
        wanted = [
            (own, self._slots.in_force(slot.manifest)) for name, slot in slots.items() if (own := self._wanted(name))
        ]
        if not wanted:
            self._samples.close()
        for capturing, manifest in wanted:
            with suppress(InferenceError, OSError):  # as when the answer holds NaN, or the disk fails
                sample = self._samples.take(manifest) if manifest.task.kind != RAW else None
                if (
                    sample
                    and sample.frame
                    and in_band(capturing, found := found_in(manifest, sample.outputs, sample.asked)[0])
                ):
                    self._keep(manifest, sample, found, IN_BAND)

    def keep_disagreement(self, manifest: Manifest, sample: Sample) -> None:
        if sample.frame and self._wanted(manifest.name):
            with suppress(InferenceError, OSError):
                found = found_in(self._slots.in_force(manifest), sample.outputs, sample.asked)[0]
                self._keep(manifest, sample, found, DISAGREEMENT)

    def _wanted(self, model: str) -> Capturing | None:
        desired, budget = self._desired() if self._config.capture else None, self._config.capture_mb_per_day * 1e6
        capturing = next((each for each in (desired.capturing if desired else ()) if each.model == model), None)
        allowed = capturing and has_budget(capturing, self._spent, budget, time.time())
        return capturing if allowed and not self._outbox.full_of_captures else None

    def _keep(self, manifest: Manifest, sample: Sample, found: Found, reason: str) -> None:
        assert sample.frame
        frame = sample.frame.array
        grid = frame[:: max(1, len(frame) // GRID), :: max(1, frame.shape[1] // GRID)].astype(np.int16)
        with self._lock:
            if not (self._wanted(manifest.name) and _is_new(grid, self._last.get(manifest.name))):
                return
            rgb, predictions = to_rgb(*sample.frame), found.predictions(labels_of(manifest, self._cache))
            body = {"model": manifest.name, "version": manifest.version, "reason": reason, "predictions": predictions}
            body |= {"width": rgb.shape[1], "height": rgb.shape[0]}
            if (room := min(MAX_JPEG_BYTES, (MAX_BODY_BYTES - len(to_json(body)) - 100) * 3 // 4)) < LEAST_JPEG_BYTES:
                return
            body["jpeg"] = base64.b64encode(_jpeg(rgb, room)).decode()
            # The budget is charged first, so that a power cut cannot overdraw it.
            spent = [*last_day(self._spent, time.time()), Spent(manifest.name, time.time(), len(to_json(body)))]
            write_atomically(self._path, SPENT.dump_json(spent))
            self._spent, self._last[manifest.name] = spent, grid
            self._outbox.append_capture(body)


def _is_new(grid: Array, last: Array | None) -> bool:
    if last is None or last.shape != grid.shape:
        return True
    return bool(np.mean(np.abs(grid - last) > LEAST_CHANGE) >= LEAST_CHANGED_SHARE)


def _jpeg(rgb: Array, most_bytes: int) -> bytes:
    """Encode the picture, scaled down as far as it must be to fit."""
    from PIL import Image  # it stays unloaded on devices that capture nothing

    picture = whole = Image.fromarray(rgb)
    while True:
        picture.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
        if buffer.tell() <= most_bytes:
            return buffer.getvalue()
        factor = 0.95 * (most_bytes / buffer.tell()) ** 0.5
        picture = whole.resize((max(1, int(picture.width * factor)), max(1, int(picture.height * factor))))
