"""Run the agent's own requests on its models, and turn answers into records."""

import io
import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jetfleet_agent.rules.engines import Slot
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.slots import Slots
from jetfleet_client import Client, Result
from jetfleet_client.locations import control_socket
from jetfleet_protocol import tensors
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import MAX_RAW_VALUES
from jetfleet_protocol.manifest import Manifest, format_shape
from jetfleet_protocol.preprocessing import Placement, input_size, normalise, place
from jetfleet_protocol.tasks import RAW, predictions
from jetfleet_protocol.tensors import Tensors, require_finite

Record = dict[str, Any]
Prepare = Callable[[Manifest], tuple[Tensors, Placement | None]]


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

    def ask(self, model: str, prepare: Prepare) -> tuple[Record, Result]:
        while True:
            slot = self.require_active(model)
            inputs, placement = prepare(slot.manifest)
            result = self._client.infer(model, inputs)
            if result.version == slot.manifest.version:  # or another version's preprocessing was used
                return self.record(slot.manifest, result, inputs[slot.manifest.inputs[0].name].shape, placement), result

    def record(self, manifest: Manifest, result: Result, shape: tuple[int, ...], placement: Placement | None) -> Record:
        """Decode an answer into a result record. `shape` is that of the first input."""
        task = manifest.task
        if task.kind != RAW:
            slot = self._slots.current.get(manifest.name)
            infinite = slot.infinite if slot and slot.manifest.version == manifest.version else None
            require_finite(result.outputs, result.outputs if infinite is None else infinite)
        labels = _lines(self._cache.path(task.labels)) if task.labels else []
        size = input_size(shape, task.preprocessing) if task.preprocessing else None
        found = predictions(task, result.outputs, labels, placement, size)
        outputs: Record = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in result.items()}
        room = MAX_RAW_VALUES
        for name in sorted(outputs, key=lambda name: result[name].size) if found is None else ():
            if (room := room - result[name].size) >= 0:
                outputs[name]["values"] = result[name].ravel().tolist()
        return {
            "type": "inference",
            "model": result.model,
            "version": result.version,
            "engine": result.engine,
            "latency_ms": round(result.latency_ms, 3),
            "predictions": None
            if found is None
            else [prediction.model_dump(exclude_none=True) for prediction in found],
            "outputs": outputs,
        }


def filtered(record: Record, min_score: float | None) -> Record | None:
    """Drop predictions under the score, and return None if none is left. Raw tensors have no score, and always pass."""
    if min_score is None or record["predictions"] is None:
        return record
    kept = [prediction for prediction in record["predictions"] if prediction["score"] >= min_score]
    return record | {"predictions": kept} if kept else None


@lru_cache(maxsize=8)
def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


if TYPE_CHECKING:
    from PIL.Image import Image


def _require_small_enough(manifest: Manifest, headers: tensors.Tensors) -> None:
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


def prepare(manifest: Manifest, content: "bytes | Image") -> tuple[tensors.Tensors, Placement | None]:
    if isinstance(content, bytes) and tensors.is_numpy(content):
        _require_small_enough(manifest, tensors.peek(io.BytesIO(content), "The input"))
        arrays = tensors.bind(tensors.unpack(io.BytesIO(content), "The input"), manifest.inputs, "the input")
        unbatched = {spec.name for spec in manifest.inputs if arrays[spec.name].ndim + 1 == len(spec.shape or ())}
        return {name: array[None] if name in unbatched else array for name, array in arrays.items()}, None
    from jetfleet_protocol import images  # Pillow stays unloaded on devices that never need it

    settings, spec = manifest.task.preprocessing, manifest.inputs[0]
    if settings is None:
        if isinstance(content, bytes):
            images.require_image(io.BytesIO(content), "The input")
        raise JetfleetError(
            f"{manifest.reference} does not say how to prepare an image.",
            "Send an .npy or .npz, or push a version with --task.",
        )
    image = images.open_image(io.BytesIO(content), "The input") if isinstance(content, bytes) else content
    values = normalise(images.to_pixels(image, settings), settings, spec.dtype)
    return images.feed(values, settings, manifest.inputs, manifest.recipe.smallest_batch(spec)), place(
        image.size, settings
    )
