"""Ask the serving process for one of a model's live requests, with its answer."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jetfleet_agent.answers.local_inference import Pixels
from jetfleet_agent.answers.records import Asked, asked_in
from jetfleet_client import InferenceError, wire
from jetfleet_client.connection import Connection
from jetfleet_client.locations import control_socket
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.tensors import Tensors

TIMEOUT_S = 30


class Sample(NamedTuple):
    frame: Pixels | None  # for `predict`; `infer` has the inputs
    inputs: Tensors
    outputs: Tensors
    asked: Asked
    latency_ms: float


class RequestSamples:
    """It keeps its connection, since the serving process would else have to fill new memory for each frame."""

    def __init__(self, state_dir: Path) -> None:
        self._path = control_socket(str(state_dir))
        self._connection: Connection | None = None

    def take(self, manifest: Manifest) -> Sample | None:
        """Return a request that this version has answered. If none is ready, one is kept for the next call."""
        with suppress(InferenceError):
            if self._connection is None or self._connection.closed:
                self._connection = Connection(self._path, TIMEOUT_S)
            header, tensors = self._connection.call({"op": "sample", "model": manifest.name})
            if header.get("version") == manifest.version:
                inputs, outputs = (
                    {key.removeprefix(side): wire.to_array(t) for key, t in tensors.items() if key.startswith(side)}
                    for side in ("in/", "out/")
                )
                frame = Pixels(inputs.pop(wire.FRAME), header["color"]) if header["color"] else None
                asked = asked_in(header["notes"], () if frame else inputs[manifest.inputs[0].name].shape)
                return Sample(frame, inputs, outputs, asked, header["ms"])
        return None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
