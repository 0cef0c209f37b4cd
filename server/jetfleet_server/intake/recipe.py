"""The precision that a version is built in, and the combinations that cannot be built."""

from pathlib import Path

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Precision
from jetfleet_server.schemas.models import PushRequest


def precision_for(request: PushRequest, declared: Precision) -> Precision:
    settings, cache = request.settings, request.calibration_cache
    precision = settings.precision or ("int8" if cache else declared)
    if precision == "int8" and declared != "int8" and not (request.samples or cache):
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


def require_calibration_cache(name: str, path: Path) -> None:
    with path.open("rb") as cache:
        if cache.read(4) != b"TRT-":
            raise JetfleetError(
                f"{name} is not a TensorRT calibration cache.",
                "One starts with a line like TRT-8502-EntropyCalibration2.",
            )
