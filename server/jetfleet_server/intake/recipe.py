"""The precision that a version is built in, and the combinations that cannot be built."""

import re
from collections.abc import Set
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Precision
from jetfleet_server.modelfiles.version_settings import VersionSettings

MAX_CACHE_BYTES = 16 << 20
LEAST_KNOWN_SHARE = 0.75  # of a cache's tensors, since plugins add some
OWN_TENSOR = re.compile(r"^\(Unnamed Layer|^ONNXTRT_|_output: ")  # which TensorRT's parser makes


def precision_for(settings: VersionSettings, declared: Precision, has_samples: bool, cache: bool) -> Precision:
    precision = settings.precision or ("int8" if cache else declared)
    if precision == "int8" and declared != "int8" and not (has_samples or cache):
        raise JetfleetError(
            "INT8 needs the ranges of real data, and the model has no Q/DQ nodes.",
            "Add --samples or --calibration-cache.",
        )
    if cache and precision != "int8":
        raise JetfleetError("A calibration cache is only for INT8.", "Leave it out.")
    if settings.dla_core is not None and precision == "fp32":
        raise JetfleetError("The DLA cannot compute in FP32.", "Add --precision fp16 or int8.")
    if settings.fp32_retry and declared != "fp32":
        raise JetfleetError(
            f"--fp32-retry needs an FP32 graph, and this one is {declared}.", "Push the FP32 export, or leave it out."
        )
    return precision


def require_calibration_cache(name: str, path: Path, tensors: Set[str]) -> None:
    """Refuse another model's cache. TensorRT finds no ranges in it, and quietly builds without INT8."""
    with path.open("rb") as cache:
        first, *lines = cache.read(MAX_CACHE_BYTES).decode(errors="replace").splitlines() or [""]
    if not first.startswith("TRT-"):
        raise JetfleetError(
            f"{name} is not a TensorRT calibration cache.", "One starts with a line like TRT-8502-EntropyCalibration2."
        )
    named = {line.rpartition(": ")[0] for line in lines if ": " in line and not OWN_TENSOR.search(line)}
    foreign = sorted(named - tensors)
    if not named & tensors or len(foreign) > (1 - LEAST_KNOWN_SHARE) * len(named):
        example = f", such as {foreign[0][:80]!r}" if foreign else ""
        raise JetfleetError(
            f"{name} is not this model's calibration cache: "
            f"{len(foreign)} of its {len(named)} tensors are not in the model{example}.",
            "Give the cache that was made from this very export, or leave it out and calibrate on --samples.",
        )
