"""Read a request, and keep it bound to its buffers so that its repeats only run."""

import time
from typing import Any, Dict, Optional, Tuple

from jetfleet_client import wire
from jetfleet_client.channel import pack
from jetfleet_client.vision.geometry import MAX_KERNEL_FRAME_BYTES, BadPicture, frame_size
from jetfleet_client.vision.settings import LEAST_SCORE, Table, task_from
from jetfleet_runtime.backend import Backend, Bound, Picture, Runner, Tensors
from jetfleet_runtime.faults import BAD_INPUT, Fault
from jetfleet_runtime.interface import check_inputs
from jetfleet_runtime.models import Model
from jetfleet_runtime.peer import Peer


class Answer:
    """Where a call's outputs go in its connection's memory, and the packet that says so."""

    def __init__(self, peer: Peer, header: wire.Header) -> None:
        self.packet = b""
        self._peer, self._header = peer, header
        self._placed: Tuple[Optional[wire.Layout], Tensors] = (None, {})

    def place(self, layout: wire.Layout) -> Tensors:
        if layout != self._placed[0]:
            self._placed, self.packet = (layout, self._peer.room_for(layout)), pack(self._header, layout)
        return self._placed[1]

    def asking_for_frame(self) -> bytes:
        return pack(dict(self._header, send_frame=True), self._placed[0] or ())


class Call:
    """One connection's request to one version, at one set of shapes."""

    def __init__(self, model: Model, peer: Peer, packet: bytes, header: wire.Header, tensors: Tensors) -> None:
        self.model, self.token, self.peer, self.packet = model, model.token, peer, packet
        self.inputs, self.latency_ms = dict(tensors), 0.0
        self.answer = Answer(peer, {"version": model.identity[1], "engine": model.identity[2]})
        self.picture: Optional[Picture] = None
        self.times: Optional[wire.Tensor] = None  # what the client spent around the engine
        self.thumbnail: Optional[wire.Tensor] = None
        self.sample: Optional[Tensors] = self.inputs  # what stands for the request: its inputs, or its whole frame
        self.color: Optional[str] = None  # of that frame
        self.notes: Dict[str, Any] = {}  # what the agent needs to decode a copy of the answer
        self.runner: Optional[Runner] = None
        self.bound: Dict[Runner, Bound] = {}
        self._locked = False
        if header["op"] == "predict":
            try:
                self._read_prediction(header)
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                text = str(error) if isinstance(error, BadPicture) else "The request is malformed: {!r}.".format(error)
                raise Fault(BAD_INPUT, text) from None
        check_inputs(model.interface, self.picture.inputs if self.picture else self.inputs)

    @property
    def current(self) -> bool:
        return self.model.pool is not None and self.token == self.model.token

    def start(self, runner: Runner) -> bool:
        """Start it on the GPU, if nothing in that would block."""
        return self._locked and runner in self.bound and self.bound[runner].start()

    def run(self, runner: Runner, backend: Backend) -> None:
        """Run it on a worker's thread. Until it is done, no other thread touches its connection's memory."""
        if runner not in self.bound:
            self.bound[runner] = runner.bind(self.inputs, self.answer.place, self.picture)
            self._locked = self.bound[runner].direct and self.peer.lock_pages(backend)
        started = time.perf_counter()
        self.bound[runner].run()
        self.latency_ms = 1e3 * (time.perf_counter() - started)

    def _read_prediction(self, header: wire.Header) -> None:
        self.times, threshold = self.inputs.pop(wire.TIMES), header["threshold"]
        width, height = map(int, header["size"])
        frame_size((height, width), "grey")
        if len(self.times.data) != wire.TIMES_FORMAT.size or not (threshold is None or 0 <= threshold <= 1):
            raise ValueError("times or threshold")
        self.notes = {"size": (width, height), "threshold": threshold}
        self.thumbnail, self.sample = self.inputs.pop(wire.THUMBNAIL, None), None
        if self.thumbnail and len(self.thumbnail.data) != 3 * wire.THUMBNAIL_SIDE**2:
            raise ValueError("thumbnail")
        if "sample" in header:
            whole = self.inputs.pop(wire.FRAME, None) or self.inputs[self.model.entry["picture_inputs"][0][0]]
            if frame_size(whole.shape, header["sample"]) != (width, height) or whole.dtype != "uint8":
                raise ValueError("sample")
            self.sample, self.color = {wire.FRAME: whole}, header["sample"]
        if "color" not in header:  # the client has prepared the inputs itself
            return
        task, specs = task_from(self.model.entry["task"]).with_threshold(threshold), self.model.entry["picture_inputs"]
        name, table = specs[0][0], header["table"]
        frame = self.inputs[name]
        frame_size(frame.shape, header["color"])
        if not (self.model.takes_frames and task.preprocessing):
            raise BadPicture("This model takes no frames here. Upgrade jetfleet_client.")
        if frame.dtype != "uint8" or len(frame.data) > MAX_KERNEL_FRAME_BYTES or len(self.inputs) > 1:
            raise ValueError("frame")
        table = self.notes["table"] = table and Table(
            str(table[0])[:255], bool(table[1]), int(table[2]), int(table[3]), bool(table[4])
        )
        inputs = {given: wire.Tensor(dtype, tuple(shape), b"") for given, dtype, shape in specs}
        least = max(LEAST_SCORE, task.decoding.lowest_threshold)
        self.picture = Picture(name, inputs, header["color"], task.preprocessing, table or None, least)
