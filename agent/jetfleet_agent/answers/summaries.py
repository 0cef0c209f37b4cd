"""Turn the serving process's counts and output samples into summaries and single results."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jetfleet_agent.answers.local_inference import LocalInference
from jetfleet_agent.answers.records import asked_in, filtered
from jetfleet_agent.rules.cameras import camera_faults
from jetfleet_agent.runtime.serving import ServingProcess
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.slots import Slots
from jetfleet_client import InferenceError, Result, wire
from jetfleet_client.vision.tasks import CLASSIFICATION, RAW
from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.jobs import Reporting
from jetfleet_protocol.messages import Desired

MAX_CLASSES = 50


@dataclass
class Decoded:
    """What one version's decoded answers have held since the last summary."""

    counts: Counter[str] = field(default_factory=Counter)
    classes: Counter[str] = field(default_factory=Counter)
    scores: float = 0

    def summary(self) -> dict[str, Any]:
        found = self.classes.total()
        scores = {"found": found, "mean_score": round(self.scores / found, 3)} if found else {}
        return {**+self.counts, "classes": dict(self.classes.most_common(MAX_CLASSES)), **scores}


class Summaries:
    def __init__(
        self,
        serving: ServingProcess,
        slots: Slots,
        inference: LocalInference,
        outbox: Outbox,
        desired: Callable[[], Desired | None],
    ) -> None:
        self._serving, self._slots, self._inference, self._outbox, self._desired = (
            serving,
            slots,
            inference,
            outbox,
            desired,
        )
        self._lock = threading.Lock()
        self._decoded: dict[tuple[str, int], Decoded] = defaultdict(Decoded)
        self._thumbnails: dict[str, Any] = {}  # each model's last
        self._missed: Counter[str] = Counter()
        self._sampling = True  # an earlier run of the agent may have asked for it

    def collect(self) -> None:
        desired = self._desired()
        wanted = {reporting.model: reporting for reporting in (desired.reporting if desired else ())}
        counted = [name for name, slot in self._slots.current.items() if slot.manifest.task.kind != RAW]
        with self._lock:
            if not (self._sampling or wanted or counted):
                return
            header, tensors = self._serving.drain_output_samples(
                counted, {name: r.sample for name, r in wanted.items()}
            )
            self._sampling = bool(wanted or counted or not header)
            self._missed.update(header.get("missed", {}))
            outputs: dict[str, dict[str, Any]] = defaultdict(dict)
            for key, tensor in tensors.items():
                number, _, name = key.partition("/")
                outputs[number][name] = wire.to_array(tensor)
            for index, answer in enumerate(header.get("answers", ())):
                try:
                    self._take(answer, outputs[str(index)], wanted.get(answer["of"][0]))
                except (InferenceError, OSError):  # as when it holds NaN
                    self._missed[answer["of"][0]] += answer["single"]

    def summarise(self) -> list[dict[str, Any]]:
        """Put a summary of each version in the outbox, and return the counts and latencies."""
        self.collect()
        with self._lock:
            for usage in (usages := self._serving.drain_usage()):
                decoded = self._decoded.pop((usage["model"], usage["version"]), None)
                more = decoded.summary() if decoded else {}
                if own := self._slots.thresholds.get(usage["model"]):  # drift is judged only under like thresholds
                    more["thresholds"] = digest_of(own.model_dump())[:8]
                if missed := self._missed.pop(usage["model"], 0):
                    more["unreported"] = missed
                self._outbox.hold("result", {"type": "summary", **usage, **more})
        return usages

    def _take(self, answer: dict[str, Any], outputs: dict[str, Any], reporting: Reporting | None) -> None:
        name, version, engine = answer["of"]
        slot = self._slots.current.get(name)
        candidates = (slot.manifest, slot.last_good) if slot else ()
        if not (manifest := next((m for m in candidates if m and m.version == version), None)):
            self._missed[name] += answer["single"]
            return
        thumbnail, asked = (
            outputs.pop(wire.THUMBNAIL, None),
            asked_in(answer["notes"], answer["shapes"][manifest.inputs[0].name]),
        )
        record = self._inference.record(manifest, Result(outputs, name, version, engine, answer["ms"]), asked)
        if (found := record["predictions"]) is not None:
            best_of_each_item = {(each.get("item"), each.get("output")): each for each in reversed(found)}.values()
            shown, decoded = (
                best_of_each_item if manifest.task.kind == CLASSIFICATION else found,
                self._decoded[name, version],
            )
            decoded.counts["decoded"] += 1
            decoded.classes.update(prediction["label"] for prediction in shown)
            decoded.scores += sum(max(0, prediction["score"]) for prediction in shown)
            if thumbnail is not None:
                decoded.counts.update(camera_faults(thumbnail, self._thumbnails.get(name)))
                self._thumbnails[name] = thumbnail.copy()
        if answer["single"] and reporting and (single := filtered(record, reporting.min_score)):
            self._outbox.hold("result", single, age_s=time.monotonic() - answer["at"])
