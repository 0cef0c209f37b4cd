"""Run the agent's own requests on its models."""

import io
import math
from pathlib import Path
from typing import NamedTuple

from jetfleet_agent.answers.pictures import decode_picture
from jetfleet_agent.answers.records import Asked, Record, found_in, labels_of, predicted, record_of
from jetfleet_agent.rules.engines import Slot
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.slots import Slots
from jetfleet_client import Client, Result, wire
from jetfleet_client.locations import control_socket
from jetfleet_client.vision.geometry import Size, frame_size
from jetfleet_client.vision.preprocessing import feed, normalise, to_pixels
from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol import tensors
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import MAX_RAW_VALUES
from jetfleet_protocol.manifest import Manifest, format_shape
from jetfleet_protocol.tensors import Array, Tensors


class Pixels(NamedTuple):
    array: Array
    color: str


class OwnClient(Client):
    """A client on the control socket, whose requests the serving process does not count as an application's."""

    socket_in = staticmethod(control_socket)


class LocalInference:
    def __init__(self, state_dir: Path, slots: Slots, cache: Cache) -> None:
        self._client, self._slots, self._cache = OwnClient(state_dir, spin=False), slots, cache

    def require_active(self, model: str) -> Slot:
        if slot := self._slots.current.get(model):
            return slot
        raise JetfleetError(f"{model} is not active on this device.", "Roll it out with `jetfleet rollout start`.")

    def ask(self, model: str, content: bytes | Pixels, with_tensors: bool = False) -> tuple[Record, Tensors]:
        """Run a picture or a file of arrays. The outputs come back only if they are asked for, or are not decoded."""
        manifest = self.require_active(model).manifest
        if isinstance(content, bytes) and not tensors.is_numpy(content):
            content = picture_from(content, "The input")
        if (
            isinstance(content, Pixels)
            and manifest.task.kind != RAW
            and manifest.task.preprocessing
            and not with_tensors
        ):
            return predicted(self._client.predict(model, *content)), {}
        while True:
            inputs, size = _request(manifest, content)
            result = self._client.infer(model, inputs)
            if result.version == manifest.version:  # or another version's preprocessing was used
                return self.record(manifest, result, Asked(inputs[manifest.inputs[0].name].shape, size)), result.outputs
            manifest = self.require_active(model).manifest

    def record(self, manifest: Manifest, result: Result, asked: Asked) -> Record:
        """Decode an answer into a result record."""
        layout = [(name, array.dtype.name, array.shape) for name, array in result.items() if name != wire.CANDIDATES]
        if manifest.task.kind != RAW:
            picked = (s for s in manifest.outputs if asked.table and s.name not in result)
            layout += [(spec.name, spec.dtype, spec.shape or ()) for spec in picked]
            return record_of(result, layout, self._predictions(manifest, result, asked))
        record, room = record_of(result, layout, None), MAX_RAW_VALUES
        for name in sorted(result, key=lambda name: result[name].size):
            if (room := room - result[name].size) >= 0:
                record["outputs"][name]["values"] = result[name].ravel().tolist()
        return record

    def _predictions(self, manifest: Manifest, result: Result, asked: Asked) -> list[Record]:
        slot, labels = self._slots.current.get(manifest.name), labels_of(manifest, self._cache)
        infinite = slot.infinite if slot and slot.manifest == manifest else None
        items = found_in(self._slots.in_force(manifest), result.outputs, asked, infinite)
        return [
            ({"item": number} if len(items) > 1 else {}) | prediction
            for number, found in enumerate(items)
            for prediction in found.predictions(labels)
        ]


def picture_from(content: bytes, what: str) -> Pixels:
    return Pixels(decode_picture(content, what, None), "rgb")


def _request(manifest: Manifest, content: bytes | Pixels) -> tuple[Tensors, Size | None]:
    if isinstance(content, bytes):
        _require_small_enough(manifest, tensors.peek(io.BytesIO(content), "The input"))
        arrays = tensors.bind(tensors.unpack(io.BytesIO(content), "The input"), manifest.inputs, "the input")
        unbatched = {spec.name for spec in manifest.inputs if arrays[spec.name].ndim + 1 == len(spec.shape or ())}
        return {name: array[None] if name in unbatched else array for name, array in arrays.items()}, None
    if (settings := manifest.task.plain().preprocessing) is None:
        raise JetfleetError(
            f"{manifest.reference} does not say how to prepare an image.",
            "Send an .npy or .npz, or push a version with --task.",
        )
    values = normalise(to_pixels(*content, settings), settings, manifest.inputs[0].dtype)
    return feed(values, manifest.picture_inputs, settings), frame_size(content.array.shape, content.color)


def _require_small_enough(manifest: Manifest, headers: Tensors) -> None:
    """Refuse arrays that no engine of this version takes, before a small file unpacks to more than the device has."""
    headers = tensors.named(headers, manifest.inputs, "the input")
    for spec in manifest.inputs:
        shapes = [profile[spec.name].max for profile in manifest.recipe.profiles if spec.name in profile]
        largest, array = max(shapes or [spec.shape or ()], key=math.prod), headers[spec.name]
        if array.size > math.prod(largest):
            raise JetfleetError(
                f"Input {spec.name!r} is {format_shape(array.shape)}, "
                f"and {manifest.reference} takes at most {format_shape(largest)}.",
                "Send an array in a shape that the model was built for.",
            )
