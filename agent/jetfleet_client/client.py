"""The client through which an application reaches the serving process."""

import fcntl
import os
import time
from contextlib import contextmanager
from typing import (
    Any,
    Callable,
    ContextManager,
    Dict,
    Iterator,
    List,
    Mapping,
    Optional,
    Sequence,
    Tuple,
    Type,
    TypeVar,
)

import numpy as np

from jetfleet_client import wire
from jetfleet_client.answer import Answer
from jetfleet_client.channel import Memory, pack, tensors_in
from jetfleet_client.connection import DISCONNECTED, Connection
from jetfleet_client.errors import BadInput, Unavailable, UnknownModel
from jetfleet_client.frames import checked_color, checked_frame, checked_threshold, compressed, new_frame_shape
from jetfleet_client.locations import default_state_dir, inference_socket, picture_socket, switch_lock
from jetfleet_client.predictor import BEFORE_INPUTS, Predictor
from jetfleet_client.together import require_version, together

T = TypeVar("T")
AnswerT = TypeVar("AnswerT", Answer, "Result")

RECONNECT_PAUSE_S = 0.05


class Result(Mapping[str, Any]):
    """NumPy arrays by output name, with the version that answered."""

    def __init__(self, outputs: Dict[str, Any], model: str, version: int, engine: str, latency_ms: float) -> None:
        self.outputs = outputs
        self.model = model
        self.version = version
        self.engine = engine
        self.latency_ms = latency_ms

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)

    def __repr__(self) -> str:
        return "<Result of {}:{} with {}>".format(self.model, self.version, ", ".join(self.outputs))


class Client:
    """Runs the device's models. It follows rollouts, reconnects by itself, and is safe across threads and forks.

    `timeout` limits the wait for an answer; `reconnect_for` the wait for a serving process that is restarting.
    With `spin`, answers that come within 2 ms are awaited without sleeping, which is faster and keeps a core busy.
    """

    socket_in = staticmethod(inference_socket)

    def __init__(
        self,
        state_dir: "Optional[str | os.PathLike[str]]" = None,
        timeout: Optional[float] = 60.0,
        reconnect_for: float = 5.0,
        spin: bool = True,
    ) -> None:
        self._idle: List[Connection] = []
        self._owner = os.getpid()
        self._state_dir = os.path.abspath(state_dir or default_state_dir())
        self._timeout, self._reconnect_for, self._spin = timeout, reconnect_for, spin
        self._predictor = Predictor()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):  # it has none if its arguments were wrong
            self.close()

    def predict(self, model: str, frame: Any, color: str = "bgr", threshold: Optional[float] = None) -> Answer:
        """Find labels or boxes in a frame, by the settings of the version that answers.

        The frame is an array of uint8 in the order `color`: bgr, rgb, bgra, rgba, grey or nv12. It can also be the
        bytes or the path of a JPEG or PNG. A `threshold` takes the place of the version's.
        """
        threshold, content = checked_threshold(threshold), compressed(frame)
        if content:
            checked_color(color)
            frame, color = self._decode_picture(content), "rgb"
        frame, color = checked_frame(frame, color)
        return self._answer(lambda connection: self._predictor.ask(connection, model, frame, color, threshold))

    def frame_session(self, model: str, width: int, height: int, color: str = "bgr") -> "FrameSession":
        """Open a session with a frame in shared memory, for a camera to write into."""
        return FrameSession(self._another(type(self)), model, width, height, color)

    def infer(self, model: str, inputs: Mapping[str, Any]) -> Result:
        """Run the active version of a model on NumPy arrays, given by input name."""
        try:
            key = (model, *[(name, array.dtype, array.shape) for name, array in inputs.items()])
        except AttributeError:
            return self.infer(model, _as_arrays(inputs))

        def ask(connection: Connection) -> Result:
            packet, places = connection.layouts.get(key) or _lay_out(connection, key)
            for place, array in zip(places, inputs.values()):
                place[...] = array
            reply, latency_ms = connection.exchange(packet)
            outputs = {name: array.copy() for name, array in reply.as_arrays().items()}
            return Result(outputs, model, reply.header["version"], reply.header["engine"], latency_ms)

        return self._answer(ask)

    def session(self, model: str, shapes: Optional[Mapping[str, Sequence[int]]] = None) -> "Session":
        """Open a session with buffers to fill in place.

        A dynamic input not in `shapes` gets the shape it was tuned for.
        """
        known, shapes = self.models(), dict(shapes or {})
        if model not in known:
            raise UnknownModel("No model {!r} is active. Active: {}.".format(model, sorted(known)), "unknown_model")
        usual = (known[model]["profiles"] or [{}])[0]
        layout = [
            (s["name"], s["dtype"], tuple(shapes.pop(s["name"], usual.get(s["name"], {}).get("opt", s["shape"]))))
            for s in known[model]["inputs"]
        ]
        if shapes or any(size < 0 for _, _, shape in layout for size in shape):
            raise BadInput("Give whole shapes, for the inputs {}.".format([name for name, _, _ in layout]), "bad_input")
        return Session(self._another(type(self)), model, layout)

    def models(self) -> Dict[str, Dict[str, Any]]:
        """Return the active models by name, each with its version, state, inputs and outputs."""
        return dict(
            self._with_connection(lambda connection: connection.exchange(pack({"op": "models"})))[0].header["models"]
        )

    def together(self) -> ContextManager[None]:
        """Have this thread's requests inside the block answered by the versions that were active when it began.

        It is cheap enough for each frame. A switch waits two seconds for it, and then its requests raise Unavailable.
        """
        return together(self._state_dir)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keep every serving model from being switched or removed, until the block or the process ends."""
        try:
            lock = open(switch_lock(self._state_dir), "rb")  # noqa: SIM115
        except OSError as error:
            advice = "Check that the agent has run, and that this user is in the group jetfleet."
            raise Unavailable(
                "Cannot open {}: {}. {}".format(error.filename, error.strerror, advice), "denied"
            ) from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            holder = os.getpid()
            try:
                yield
            finally:
                if os.getpid() == holder:  # closing is not enough, if a child was forked meanwhile
                    fcntl.flock(lock, fcntl.LOCK_UN)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.abandon()

    def _another(self, kind: "Type[Client]") -> "Client":
        return kind(self._state_dir, self._timeout, self._reconnect_for, self._spin)

    def _decode_picture(self, content: bytes) -> Any:
        """Have the agent decode a picture. The connection is not kept, or a large picture's memory would be too."""

        def ask(connection: Connection) -> Any:
            layout = connection.channel.write({"picture": wire.Tensor("uint8", (len(content),), content)})
            return connection.exchange(pack({}, layout))[0].as_arrays()["rgb"]

        with self._another(_PictureClient) as agent:
            return agent._with_connection(ask)

    def _answer(self, ask: Callable[[Connection], AnswerT]) -> AnswerT:
        answer = self._with_connection(ask)
        require_version(self._state_dir, answer.model, answer.version)
        return answer

    def _with_connection(self, ask: Callable[[Connection], T]) -> T:
        if self._owner != os.getpid():
            self.close()
            self._owner = os.getpid()
        deadline, sent = None, 0
        while True:
            try:
                try:
                    connection = self._idle.pop()
                except IndexError:
                    connection = Connection(self.socket_in(self._state_dir), self._timeout, self._spin)
                sent += 1
                try:
                    return ask(connection)
                finally:
                    if not connection.closed:
                        self._idle.append(connection)
            except Unavailable as error:
                deadline = deadline or time.monotonic() + self._reconnect_for
                # Sent twice at most, in case this very request is what crashes the process.
                if error.kind != DISCONNECTED or sent > 1 or time.monotonic() >= deadline:
                    raise
            self.close()
            time.sleep(RECONNECT_PAUSE_S)


class _PictureClient(Client):
    socket_in = staticmethod(picture_socket)


class _BaseSession:
    def __init__(self, client: Client, model: str, layout: wire.Layout) -> None:
        self._client, self._model, self._owner = client, model, os.getpid()
        self._memory = Memory.for_layout(_within_limit(layout))
        self._arrays = {name: wire.to_array(tensor) for name, tensor in tensors_in(self._memory, layout).items()}

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def _answer(self, ask: Callable[[Connection], AnswerT]) -> AnswerT:
        if self._owner != os.getpid():
            raise BadInput("This session's buffers belong to the parent process. Open another.", "bad_input")
        return self._client._answer(ask)


class FrameSession(_BaseSession):
    """Runs frames of one size without copying them: fill `frame`, then call `predict`.

    Use it from one thread of one process.
    """

    def __init__(self, client: Client, model: str, width: int, height: int, color: str) -> None:
        self._color = checked_color(color)
        super().__init__(
            client, model, [*BEFORE_INPUTS, ("frame", "uint8", new_frame_shape(width, height, self._color))]
        )

    @property
    def frame(self) -> Any:
        """The array to fill. It cannot be replaced: write into it, as with `camera.read(session.frame)`."""
        return self._arrays["frame"]

    def predict(self, threshold: Optional[float] = None) -> Answer:
        """Find labels or boxes in `frame`. The answer stays as it is when the frame is filled again."""
        request = (self._model, self.frame, self._color, checked_threshold(threshold), self._memory)
        return self._answer(lambda connection: self._client._predictor.ask(connection, *request))


class Session(_BaseSession):
    """Runs requests of one shape without copying: fill `inputs`, then call `run`.

    Use it from one thread of one process.
    """

    def __init__(self, client: Client, model: str, layout: wire.Layout) -> None:
        super().__init__(client, model, layout)
        self._packet = pack({"op": "infer", "model": model}, layout)
        self.inputs = self._arrays

    def run(self) -> Result:
        """Run the model on `inputs`. The next run overwrites the result's arrays."""
        return self._answer(self._ask)

    def _ask(self, connection: Connection) -> Result:
        if connection.channel.ours is not self._memory:
            connection.channel.use(self._memory)
        reply, latency_ms = connection.exchange(self._packet)
        return Result(reply.as_arrays(), self._model, reply.header["version"], reply.header["engine"], latency_ms)


def _lay_out(connection: Connection, key: Tuple[Any, ...]) -> Tuple[bytes, List[Any]]:
    model, *inputs = key
    for name, dtype, _ in inputs:
        if getattr(dtype, "name", None) not in wire.ITEM_BYTES:
            raise BadInput("Input {!r} is {}, not an array of numbers from NumPy.".format(name, dtype), "bad_input")
    layout = _within_limit([(name, dtype.name, shape) for name, dtype, shape in inputs])
    places = connection.room_for(layout)
    request = connection.layouts[key] = pack({"op": "infer", "model": model}, layout), places
    return request


def _within_limit(layout: wire.Layout) -> wire.Layout:
    if sum(wire.byte_count(dtype, shape) for _, dtype, shape in layout) > wire.MAX_TENSOR_BYTES:
        limit = wire.MAX_TENSOR_BYTES >> 20
        raise BadInput("The inputs exceed {} MiB. Send a smaller batch.".format(limit), "bad_input")
    return layout


def _as_arrays(inputs: Mapping[str, Any]) -> Dict[str, Any]:
    if not isinstance(inputs, Mapping):
        raise BadInput('Give the inputs by name, as in {"images": array}.', "bad_input")
    return {name: np.asarray(value) for name, value in inputs.items()}
