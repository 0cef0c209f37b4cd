"""Copies of a few answers, for the agent to decode into class counts and single results."""

import json
import random
import time
from collections import Counter
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple

from jetfleet_client.channel import MAX_PACKET_BYTES
from jetfleet_client.wire import THUMBNAIL, Frame, Tensor
from jetfleet_runtime.backend import Tensors

MAX_BYTES = 32 << 20
MAX_ANSWERS = 256
MAX_HEADER_BYTES = MAX_PACKET_BYTES - (16 << 10)
COUNTING_INTERVAL_S = 1.0

Identity = Tuple[str, int, str]  # model, version and engine


class OutputSamples:
    def __init__(self) -> None:
        self._next_count: Dict[str, float] = {}
        self._shares: Mapping[str, float] = {}
        self._answers: List[Dict[str, Any]] = []
        self._tensors: Tensors = {}
        self._bytes = self._header_bytes = 0
        self._missed: "Counter[str]" = Counter()

    def offer(
        self,
        identity: Identity,
        inputs: Tensors,
        outputs: Tensors,
        latency_ms: float,
        from_agent: bool,
        notes: Optional[Mapping[str, Any]] = None,
        thumbnail: Optional[bytes] = None,
    ) -> None:
        """Copy an answer if it is due.

        The agent's own requests are only counted, since it reports their results itself.
        """
        name, now = identity[0], time.monotonic()
        single = name in self._shares and not from_agent and random.random() < self._shares[name]
        if not single and now < self._next_count.get(name, now + 1):
            return
        if name in self._next_count:
            self._next_count[name] = now + COUNTING_INTERVAL_S
        if thumbnail:
            outputs = dict(outputs, **{THUMBNAIL: Tensor("uint8", (len(thumbnail),), thumbnail)})
        size = sum(len(tensor.data) for tensor in outputs.values())
        described = (
            256
            + len(json.dumps(notes))
            + sum(len(json.dumps([key, t.shape])) + 20 for side in (inputs, outputs) for key, t in side.items())
        )
        too_large = self._bytes + size > MAX_BYTES or self._header_bytes + described > MAX_HEADER_BYTES
        if too_large or len(self._answers) >= MAX_ANSWERS:
            self._missed[name] += single
            return
        self._bytes, self._header_bytes = self._bytes + size, self._header_bytes + described
        for output, tensor in outputs.items():
            self._tensors["{}/{}".format(len(self._answers), output)] = tensor._replace(data=bytes(tensor.data))
        shapes = {given: tensor.shape for given, tensor in inputs.items()}
        self._answers.append(
            {"of": identity, "single": single, "at": now, "ms": round(latency_ms, 3), "shapes": shapes, "notes": notes}
        )

    def drain(self, counted: Sequence[str], shares: Mapping[str, float]) -> Frame:
        """Hand over the copies, and set what to copy next: one answer a second of each counted model, and these shares
        of all.
        """
        self._next_count, self._shares = {name: self._next_count.get(name, 0) for name in counted}, shares
        frame = {"answers": self._answers, "missed": +self._missed}, self._tensors
        self._answers, self._tensors, self._missed = [], {}, Counter()
        self._bytes = self._header_bytes = 0
        return frame
