"""From a file's bytes, a picture or arrays, to a request for a model."""

import io
from typing import TYPE_CHECKING

from jetfleet_protocol import tensors
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.preprocessing import Placement, normalise, place

if TYPE_CHECKING:
    from PIL.Image import Image


def prepare(manifest: Manifest, content: "bytes | Image") -> tuple[tensors.Tensors, Placement | None]:
    if isinstance(content, bytes) and tensors.is_numpy(content):
        arrays = tensors.bind(tensors.unpack(io.BytesIO(content), "The input"), manifest.inputs, "the input")
        unbatched = {spec.name for spec in manifest.inputs if arrays[spec.name].ndim + 1 == len(spec.shape or ())}
        return {name: array[None] if name in unbatched else array for name, array in arrays.items()}, None
    from jetfleet_protocol import images  # Pillow stays unloaded on devices that never need it

    image = images.open_image(io.BytesIO(content), "The input") if isinstance(content, bytes) else content
    settings, spec = manifest.task.preprocessing, manifest.inputs[0]
    if settings is None:
        raise JetfleetError(
            f"{manifest.reference} does not say how to prepare an image.",
            "Send an .npy or .npz, or push a version with --task.",
        )
    values = normalise(images.to_pixels(image, settings), settings, spec.dtype)
    return images.feed(values, settings, manifest.inputs, manifest.recipe.smallest_batch(spec)), place(
        image.size, settings
    )
