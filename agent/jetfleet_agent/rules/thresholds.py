"""Apply a device's own thresholds to a version."""

from collections.abc import Sequence

from jetfleet_protocol.jobs import Thresholds
from jetfleet_protocol.manifest import Manifest


def with_thresholds(manifest: Manifest, own: Thresholds, labels: Sequence[str]) -> Manifest:
    """A class that the version excludes stays excluded. With no labels, a class is named by its number."""
    decoding = manifest.task.plain().with_threshold(own.threshold).decoding
    classes = enumerate(labels) if labels else ((int(name), name) for name in own.by_class if name.isdecimal())
    by_number = {
        n: own.by_class[name] for n, name in classes if name in own.by_class and decoding.threshold_for(n) <= 1
    }
    values = {"threshold": decoding.threshold, "class_thresholds": {**decoding.class_thresholds, **by_number}}
    task = manifest.task.model_copy(update={"decoding": manifest.task.decoding.model_copy(update=values)})
    return manifest.model_copy(update={"task": task})
