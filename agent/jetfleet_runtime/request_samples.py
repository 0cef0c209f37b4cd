"""Copies of single requests with their answers, which the agent asks for one at a time: for shadows and captures.

A client sends only the rows of a frame that its model reads, or only the inputs that it has made of it. So while a
sample is wanted, answers ask their clients to send the next frame whole.
"""

import time
from typing import Dict, Optional

from jetfleet_client.wire import Frame, Tensor
from jetfleet_runtime.backend import Tensors
from jetfleet_runtime.calls import Call

MAX_BYTES = 64 << 20
FORGOTTEN_AFTER_S = 10
INPUT, OUTPUT = "in/", "out/"


class _Sample:
    def __init__(self) -> None:
        self.asked_at = 0.0
        self.call: Optional[Call] = None  # whose inputs are copied, and whose answer is awaited
        self.inputs: Tensors = {}
        self.ready: Optional[Frame] = None
        self._buffers: Dict[str, bytearray] = {}  # used again, since new memory costs more than the copy

    def copies(self, prefix: str, tensors: Tensors) -> Tensors:
        for name, tensor in tensors.items():
            buffer = self._buffers.get(prefix + name)
            if buffer is None or len(buffer) != len(tensor.data):
                buffer = self._buffers[prefix + name] = bytearray(len(tensor.data))
            memoryview(buffer)[:] = tensor.data
        return {prefix + n: Tensor(t.dtype, t.shape, self._buffers[prefix + n]) for n, t in tensors.items()}


class RequestSamples:
    def __init__(self) -> None:
        self.wanted: Dict[str, _Sample] = {}  # by model
        self._samples: Dict[str, _Sample] = {}

    def take(self, name: str) -> Frame:
        """Hand over the model's sample. If there is none, the next request becomes one."""
        sample = self._samples.setdefault(name, _Sample())
        ready, sample.ready, sample.asked_at = sample.ready, None, time.monotonic()
        if not ready:
            self.wanted[name] = sample
        return ready or ({}, {})

    def copy_inputs(self, call: Call) -> None:
        """Call this once the request has started, so that the copy is made while the engine runs."""
        sample = self.wanted.get(call.model.identity[0])
        busy = sample and sample.call and sample.call.peer.call is sample.call and sample.call is not call
        if sample and call.sample and not busy and _size(call.sample) <= MAX_BYTES:
            sample.call, sample.inputs = call, sample.copies(INPUT, call.sample)

    def copy_answer(self, call: Call) -> None:
        name, version, _ = call.model.identity
        sample = self.wanted.get(name)
        if sample and sample.call is call and call.runner:
            sample.call, outputs = None, call.bound[call.runner].outputs
            if _size(outputs) <= MAX_BYTES:
                header = {"version": version, "ms": call.latency_ms, "color": call.color, "notes": call.notes}
                sample.ready = header, dict(sample.inputs, **sample.copies(OUTPUT, outputs))
                del self.wanted[name]

    def expire(self) -> None:
        for name, sample in list(self._samples.items()):
            if time.monotonic() - sample.asked_at > FORGOTTEN_AFTER_S:
                del self._samples[name]
                self.wanted.pop(name, None)


def _size(tensors: Tensors) -> int:
    return sum(len(tensor.data) for tensor in tensors.values())
