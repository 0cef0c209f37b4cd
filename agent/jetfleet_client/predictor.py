"""Take a frame to a model and back, by the settings of the version that answers.

Each request names the settings that it was prepared for. After a swap the serving process refuses it, and it is
prepared again. The kernels prepare the frame where the device has checked them, and NumPy does otherwise.
"""

import time
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from jetfleet_client import wire
from jetfleet_client.answer import Answer, decode
from jetfleet_client.channel import Memory, pack
from jetfleet_client.connection import Connection, Reply
from jetfleet_client.errors import BadInput, InferenceError
from jetfleet_client.vision.geometry import MAX_KERNEL_FRAME_BYTES, Placement, filling, frame_size, place
from jetfleet_client.vision.preprocessing import normalise, rows_used, to_pixels
from jetfleet_client.vision.settings import Table, Task, task_from
from jetfleet_client.vision.tasks import TASKS, decoder_of

BEFORE_INPUTS = [
    (wire.TIMES, "float64", (2,)),
    (wire.THUMBNAIL, "uint8", (wire.THUMBNAIL_SIDE, wire.THUMBNAIL_SIDE, 3)),
]
WORTH_WAKING_BYTES = 1 << 20  # copying so much takes about as long as the serving process needs to wake up


class Version:
    """What the client knows of a model's active version."""

    def __init__(self, model: str, reply: Reply) -> None:
        header = reply.header
        self.model, self.token, self.infinite, self.kernels = (
            model,
            header["token"],
            header["infinite"],
            header["kernels"],
        )
        self.inputs = [(name, dtype, tuple(shape)) for name, dtype, shape in header["picture_inputs"] or ()]
        self.labels = bytes(reply.tensors["labels"].data).decode("utf-8", "replace").splitlines()
        self.table: Optional[Table] = None  # these two are learned from its first answer, which comes whole
        self.outputs: wire.Layout = ()
        self.after_ms = -1.0
        self.send_frame = header.get("send_frame", False)  # the agent wants the next one whole, as a sample
        reference = "{}:{}".format(model, header["version"])
        try:
            self.task = task_from(header["task"] or {})
            decoder = TASKS[self.task.kind].decoder
        except (TypeError, KeyError):
            text = (
                "{} has a task or setting that this jetfleet_client does not know. Install the agent's release of it."
            )
            raise InferenceError(text.format(reference), "client_too_old") from None
        if not (decoder and self.task.preprocessing):
            lack = "does not take a picture" if decoder else "has no task"
            text = "{} {}, so `predict` cannot use it. Push it with --task, or give its tensors to `infer`."
            raise BadInput(text.format(reference, lack), "bad_input")


class Request(NamedTuple):
    packet: bytes
    times: Any
    thumbnail: Any
    spots: Tuple[Any, ...]  # the index of the thumbnail's pixels in the frame
    inputs: List[Any]
    sample: Any  # where the frame goes beside the inputs, if it does
    by_kernels: bool
    rows: List[slice]
    task: Task
    placement: Placement
    table: Optional[Table]


class Predictor:
    def __init__(self) -> None:
        self._versions: Dict[str, Version] = {}

    def ask(
        self,
        connection: Connection,
        model: str,
        frame: Any,
        color: str,
        threshold: Optional[float],
        memory: Optional[Memory] = None,
    ) -> Answer:
        """`memory` is a session's, in which the frame lies already."""
        while True:
            version = self._versions.get(model) or self.learn(connection, model)
            try:
                return _run(connection, version, frame, color, threshold, memory)
            except InferenceError as error:
                if error.kind != wire.CHANGED:
                    raise
            self._versions.pop(model, None)

    def learn(self, connection: Connection, model: str) -> Version:
        try:
            reply = connection.exchange(pack({"op": "settings", "model": model}))[0]
        except InferenceError as error:
            if error.kind == "unknown_operation":
                raise InferenceError("This device's agent is too old for `predict`. Upgrade it.", error.kind) from None
            raise
        version = self._versions[model] = Version(model, reply)
        return version


def _run(
    connection: Connection,
    version: Version,
    frame: Any,
    color: str,
    threshold: Optional[float],
    memory: Optional[Memory],
) -> Answer:
    started = time.perf_counter()
    key = (version.model, version.token, version.table, frame.shape, color, threshold, version.send_frame)
    request = connection.layouts.get(key)
    if request is None:
        request = connection.layouts[key] = _lay_out(connection, version, frame, color, threshold, memory)
    task = request.task
    if not request.by_kernels:
        assert task.preprocessing
        pixels = to_pixels(frame, color, task.preprocessing)
        normalise(pixels, task.preprocessing, version.inputs[0][1], out=request.inputs[0])
        for other in request.inputs[1:]:
            other[...] = filling(other.shape, task.preprocessing)
        if request.sample is not None:
            request.sample[...] = frame
    elif memory is None:
        if frame.size >= WORTH_WAKING_BYTES:
            connection.wake()
        for rows in request.rows:
            request.inputs[0][rows] = frame[rows]
    request.thumbnail[...] = frame[request.spots]
    before_ms = 1e3 * (time.perf_counter() - started)
    wire.TIMES_FORMAT.pack_into(request.times, 0, before_ms, version.after_ms)
    reply, latency_ms = connection.exchange(request.packet)
    started, outputs = time.perf_counter(), reply.as_arrays()
    version.send_frame = "send_frame" in reply.header
    found = decode(task, outputs, version.infinite, request.placement, request.table)[0]
    if wire.CANDIDATES not in outputs:
        version.outputs = wire.layout_of(reply.tensors)
        if version.kernels and version.table is None:
            decoder = decoder_of(task.kind)
            table = decoder.table(task, decoder.items(task, outputs)[0])
            # The kernel takes infinity for a fault, so it is not used where the reference may have some.
            is_finite = table and version.infinite is not None and table.output not in version.infinite
            version.table = table if is_finite else None
    version.after_ms = 1e3 * (time.perf_counter() - started)
    times = (before_ms, latency_ms, version.after_ms)
    return Answer(found, version.labels, version.model, reply.header, times, version.outputs)


def _lay_out(
    connection: Connection,
    version: Version,
    frame: Any,
    color: str,
    threshold: Optional[float],
    memory: Optional[Memory],
) -> Request:
    task, size, table = version.task.with_threshold(threshold), frame_size(frame.shape, color), version.table
    assert task.preprocessing
    header = {"op": "predict", "model": version.model, "token": version.token, "size": size, "threshold": threshold}
    by_kernels = version.kernels and frame.size <= MAX_KERNEL_FRAME_BYTES
    if by_kernels:
        header.update(color=color, table=table)
    if memory and by_kernels != (connection.channel.ours is memory):
        connection.use(memory if by_kernels else None)
    layout = [*BEFORE_INPUTS, *([(version.inputs[0][0], "uint8", frame.shape)] if by_kernels else version.inputs)]
    placement, rows = place(size, task.preprocessing), [slice(None)]
    if version.send_frame:
        header.update(sample=color)
        layout += [] if by_kernels else [(wire.FRAME, "uint8", frame.shape)]
    else:
        rows = rows_used(color, placement, task.preprocessing)
    times, thumbnail, *inputs = connection.room_for(layout)
    sample = inputs.pop() if layout[-1][0] == wire.FRAME else None
    spots = (_spread(size[1]), _spread(size[0]), slice(3) if frame.ndim == 3 else None)
    thumbnail = thumbnail[: size[1], : size[0]]
    return Request(
        pack(header, layout), times, thumbnail, spots, inputs, sample, by_kernels, rows, task, placement, table
    )


def _spread(side: int) -> slice:
    step = max(1, side // wire.THUMBNAIL_SIDE)
    return slice(step // 2, min(side, step * wire.THUMBNAIL_SIDE), step)
