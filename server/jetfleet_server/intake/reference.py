"""The outputs that every device's engine is held to: ONNX Runtime's, on the CPU."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.tensors import Tensors
from jetfleet_server.intake.samples import Sample

TOO_NEW = re.compile("Unsupported model IR version|under development")


class CannotLoad(JetfleetError):
    """ONNX Runtime cannot run this model at all, though TensorRT may."""


def open_session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Higher levels fuse Q/DQ into integer kernels, which saturate on some CPUs.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise CannotLoad(
            f"ONNX Runtime cannot load the model: {_reason(error, path)}.",
            "Upgrade onnxruntime on the server, or export the model with an older opset and IR version."
            if TOO_NEW.search(str(error))
            else "If it needs a TensorRT plugin, give --samples and the right outputs for them as --expected.",
        ) from None


def run_session(session: Any, path: Path, inputs: Tensors, source: str) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    try:
        return dict(zip(names, map(np.asarray, session.run(names, inputs)), strict=True))
    except Exception as error:
        raise JetfleetError(
            f"The model fails on {source}: {_reason(error, path)}.",
            "Give --samples and --shape values that it accepts.",
        ) from None


def run_reference(path: Path, samples: Sequence[Sample]) -> list[Tensors]:
    session = open_session(path)
    return [run_session(session, path, sample.arrays, sample.source) for sample in samples]


def _reason(error: Exception, path: Path) -> str:
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).replace(
        f"Load model from {path} failed:", ""
    )
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\) ", "", text)  # the C++ file and function
    return " ".join(text.replace(f"{path.parent}/", "").split())[:500].rstrip(".")
