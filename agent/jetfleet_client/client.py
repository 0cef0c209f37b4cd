"""The application's way to the serving process."""

import fcntl
import os
import time
from contextlib import contextmanager
from typing import Any, Dict, Iterator, List, Mapping, Optional

from jetfleet_client import wire
from jetfleet_client.connection import DISCONNECTED, Connection
from jetfleet_client.errors import BadInput, Unavailable
from jetfleet_client.locations import default_state_dir, inference_socket, switch_lock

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
    """Safe to share between threads and to use after a fork. It follows rollouts and reconnects by itself.

    `timeout` limits the wait for an answer; `reconnect_for` the wait for a serving process that is restarting.
    """

    def __init__(
        self, state_dir: "Optional[str | os.PathLike[str]]" = None, timeout: float = 60.0, reconnect_for: float = 5.0
    ) -> None:
        self._idle: List[Connection] = []
        self._owner = os.getpid()
        self._state_dir = os.path.abspath(state_dir or default_state_dir())
        self._path = inference_socket(self._state_dir)
        self._timeout = timeout
        self._reconnect_for = reconnect_for

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def infer(self, model: str, inputs: Mapping[str, Any]) -> Result:
        """Run the active version of a model on NumPy arrays, given by input name."""
        reply, outputs = self._call({"op": "infer", "model": model}, _tensors(inputs))
        arrays = {name: wire.to_array(tensor) for name, tensor in outputs.items()}
        return Result(arrays, model, reply["version"], reply["engine"], reply["latency_ms"])

    def models(self) -> Dict[str, Dict[str, Any]]:
        """The active models by name, each with its version, state, inputs and outputs."""
        return dict(self._call({"op": "models"}, {})[0]["models"])

    @contextmanager
    def hold(self) -> Iterator[None]:
        """While this lasts, no model that is serving is switched or removed. It ends with the process too."""
        try:
            lock = open(switch_lock(self._state_dir), "rb")  # noqa: SIM115
        except OSError as error:
            advice = "Check that the agent has run, and that this user is in the group jetfleet."
            raise Unavailable(
                "Cannot open {}: {}. {}".format(error.filename, error.strerror, advice), "denied"
            ) from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.abandon()

    def _call(self, header: wire.Header, tensors: Dict[str, wire.Tensor]) -> wire.Frame:
        deadline = time.monotonic() + self._reconnect_for
        sent = 0
        while True:
            try:
                connection = self._connection()
                sent += 1
                try:
                    return connection.call(header, tensors)
                finally:
                    if not connection.closed:
                        self._idle.append(connection)
            except Unavailable as error:
                # Sent twice at most, in case this very request is what crashes the process.
                if error.kind != DISCONNECTED or sent > 1 or time.monotonic() > deadline:
                    raise
            self.close()
            time.sleep(RECONNECT_PAUSE_S)

    def _connection(self) -> Connection:
        if self._owner != os.getpid():
            self.close()
            self._owner = os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return Connection(self._path, self._timeout)


def _tensors(inputs: Mapping[str, Any]) -> Dict[str, wire.Tensor]:
    import numpy as np

    if not isinstance(inputs, Mapping):
        raise BadInput('Give the inputs by name, as in {"images": array}.', "bad_input")
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    for name, array in arrays.items():
        if array.dtype.name not in wire.ITEM_BYTES:
            raise BadInput("Input {!r} is {}, not an array of numbers.".format(name, array.dtype), "bad_input")
    if sum(array.nbytes for array in arrays.values()) > wire.MAX_TENSOR_BYTES:
        raise BadInput(
            "The inputs exceed {} MiB. Send a smaller batch.".format(wire.MAX_TENSOR_BYTES >> 20), "bad_input"
        )
    return {name: wire.from_array(array) for name, array in arrays.items()}
