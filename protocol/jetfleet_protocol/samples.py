"""Read a version's samples as its inputs."""

from collections.abc import Generator
from pathlib import Path

import numpy as np

from jetfleet_client.vision.preprocessing import normalise
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.tensors import Tensors, read_series


def read_samples(path: Path, manifest: Manifest) -> Generator[Tensors, None, None]:
    """Yield the samples as inputs. Pictures travel as resized bytes, which are small and need no second resize."""
    settings = manifest.task.plain().preprocessing
    for sample in read_series(path):
        if settings and sample[(image := manifest.inputs[0]).name].dtype == np.uint8:
            sample[image.name] = normalise(sample[image.name], settings, image.dtype)
        yield sample
