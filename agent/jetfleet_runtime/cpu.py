"""ONNX Runtime on the CPU. Its plan is the graph as this release optimises it."""

import os
from typing import Any, Dict, Optional

from jetfleet_client.wire import from_array, to_array
from jetfleet_runtime import faults
from jetfleet_runtime.backend import PLAN_FILE, Backend, BuildJob, Built, Picture, Progress, Runner, Tensors
from jetfleet_runtime.interface import Interface

PROVIDERS = ["CPUExecutionProvider"]


class CpuBackend(Backend):
    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its maker
        import onnxruntime

        self._ort = onnxruntime

    def describe(self) -> Dict[str, Any]:
        return {"version": self._ort.__version__, "problems": {}}

    def build(self, job: BuildJob, progress: Progress) -> Built:
        progress("optimising", None)
        options = self._options()
        # The highest level lays weights out for this very CPU, so it is left to each load.
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = os.path.join(job.folder, PLAN_FILE)
        if job.has_external_weights:
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        try:
            self._ort.InferenceSession(job.onnx, options, providers=PROVIDERS)
        except Exception as error:
            unknown = any(
                text in str(error) for text in ("not a registered function/op", "No Op registered", "NOT_IMPL")
            )
            raise faults.classed(str(error), faults.UNSUPPORTED_OPERATOR if unknown else faults.PARSE_FAILED) from None
        notes = []
        if job.precision not in ("fp32", job.graph_precision):
            notes.append("The CPU backend runs the graph as it is, in {}.".format(job.graph_precision))
        if job.dla_core is not None:
            notes.append("The CPU backend has no DLA.")
        return Built(job.graph_precision, notes)

    def load(self, folder: str, interface: Interface) -> Runner:
        plan = os.path.join(folder, PLAN_FILE)
        return CpuRunner(self._ort.InferenceSession(plan, self._options(), providers=PROVIDERS))

    def _options(self) -> Any:
        options = self._ort.SessionOptions()
        # Spinning threads would take whole cores from the application between requests.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options


class CpuRunner(Runner):
    def __init__(self, session: Any) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def infer(self, inputs: Tensors, picture: Optional[Picture] = None) -> Tensors:
        arrays = self._session.run(self._outputs, {name: to_array(tensor) for name, tensor in inputs.items()})
        return {name: from_array(array) for name, array in zip(self._outputs, arrays)}

    def close(self) -> None:
        self._session = None
