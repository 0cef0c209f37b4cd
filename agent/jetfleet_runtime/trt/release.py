"""The installed TensorRT, with the builder's differences between releases evened out.

Features are found by name, never by version or by an enum's number: both have moved.
"""

import ctypes
import re
import sys
from collections import deque
from typing import Any, Deque, Optional, Tuple

from jetfleet_runtime.backend import Progress
from jetfleet_runtime.faults import UNSUPPORTED_TYPE, Fault
from jetfleet_runtime.trt.phases import Phases

# Not trt.nptype: up to 8.5.2 it fails for every type under NumPy 1.24.
DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
LIBRARY_TACTICS = ("CUBLAS", "CUBLAS_LT", "CUDNN")
_SKIPPED_FOR_MEMORY = re.compile(
    r"due to insuff?icient memory|memory is insufficient to use tactic"
)  # 8.2 misspells it


class Release:
    def __init__(self) -> None:
        import tensorrt

        self.trt: Any = tensorrt
        self.version: str = tensorrt.__version__
        if not hasattr(tensorrt.Builder, "build_serialized_network"):
            raise Fault("too_old", "TensorRT {} is older than 8.0.".format(self.version))
        self._errors: Deque[str] = deque(maxlen=3)
        self.parser_place = ""  # the logged line that names the node where parsing stopped
        self.skipped_for_memory = False  # whether the builder left a kernel out because it did not fit
        self.logger = self._new_logger()
        # Parsing registers the plugins as a side effect; a process that only loads a plan must ask.
        tensorrt.init_libnvinfer_plugins(self.logger, "")

    @property
    def strongly_typed(self) -> bool:
        """Whether the graph alone decides precision, as it does from TensorRT 11."""
        return not hasattr(self.trt.BuilderFlag, "FP16")

    def take_errors(self) -> str:
        """Return why the last call failed. TensorRT returns None or False, and only logs the reason."""
        errors = " ".join(self._errors)
        self._errors.clear()
        return errors

    def dtype_name(self, tensor: str, dtype: Any) -> str:
        for name, ours in DTYPES.items():
            if hasattr(self.trt.DataType, name) and dtype == getattr(self.trt.DataType, name):
                return ours
        raise Fault(UNSUPPORTED_TYPE, "Tensor {!r} is {}, which NumPy cannot hold.".format(tensor, dtype))

    def create_network(self, builder: Any) -> Any:
        explicit_batch = getattr(self.trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
        return builder.create_network(0 if explicit_batch is None else 1 << int(explicit_batch))

    def limit_memory(self, config: Any, workspace_bytes: int, tactic_bytes: Optional[int]) -> None:
        """Limit the engine's workspace, and the memory in which the builder tries kernels.

        The first is by default nothing at all in 8.2, and the whole of a Jetson's RAM in 10. The second is 75% of it.
        """
        if not hasattr(config, "set_memory_pool_limit"):
            config.max_workspace_size = workspace_bytes
            return
        pools = self.trt.MemoryPoolType
        config.set_memory_pool_limit(pools.WORKSPACE, workspace_bytes)
        if tactic_bytes and hasattr(pools, "TACTIC_DRAM"):  # it ignores a size that is not a power of two
            config.set_memory_pool_limit(pools.TACTIC_DRAM, 1 << tactic_bytes.bit_length() - 1)

    def obey_precisions(self, config: Any) -> None:
        flags = self.trt.BuilderFlag
        obey = getattr(flags, "OBEY_PRECISION_CONSTRAINTS", None)  # from 8.2
        config.set_flag(flags.STRICT_TYPES if obey is None else obey)

    def use_library_tactics(self, config: Any, wanted: bool) -> None:
        """Allow or forbid cuBLAS and cuDNN, which cost each process hundreds of MB.

        They are on by default up to 8.6.
        """
        sources = self.trt.TacticSource
        mask = sum(1 << int(getattr(sources, name)) for name in LIBRARY_TACTICS if hasattr(sources, name))
        if mask:
            current = config.get_tactic_sources()
            config.set_tactic_sources(current | mask if wanted else current & ~mask)

    def watch_progress(self, config: Any, progress: Progress) -> Any:
        """Report the steps of a build, from TensorRT 10. Keep the result alive until the build ends."""
        if not hasattr(self.trt, "IProgressMonitor"):
            return None
        phases = Phases()

        def phase_start(_self: Any, phase: str, parent: Optional[str], count: int) -> None:
            phases.start(phase, parent, count)

        def step_complete(_self: Any, phase: str, step: int) -> bool:
            if phases.complete(phase, step):
                progress("building", phases.done)
            return True

        def phase_finish(_self: Any, phase: str) -> None:
            """Do nothing, since the phase's parent reports the step."""

        monitor = subclass_instance(self.trt.IProgressMonitor, phase_start, step_complete, phase_finish)
        config.progress_monitor = monitor
        return monitor

    def library_version(self) -> Optional[Tuple[int, ...]]:
        """The version of the libnvinfer that was really loaded, which a stray copy makes differ from the binding's."""
        with open("/proc/self/maps", errors="replace") as maps:
            found = re.search(r"/.*/libnvinfer\.so[.\d]*$", maps.read(), re.M)
        if not found:
            return None
        library = ctypes.CDLL(found.group())
        build = (library.getInferLibBuildVersion(),) if hasattr(library, "getInferLibBuildVersion") else ()
        return decode_version(library.getInferLibVersion()) + build

    def _new_logger(self) -> Any:
        severities = self.trt.Logger.Severity  # 8.0 has no ILogger.Severity

        def log(_self: Any, severity: Any, message: str) -> None:
            if "While parsing node number" in message:
                self.parser_place = self.parser_place or message
            if _SKIPPED_FOR_MEMORY.search(message):
                self.skipped_for_memory = True
            elif int(severity) <= int(severities.ERROR):
                self._errors.append(message.strip()[:400])
            if int(severity) <= int(severities.WARNING):
                print("TensorRT:", message.strip(), file=sys.stderr)

        return subclass_instance(self.trt.ILogger, log)


def decode_version(number: int) -> Tuple[int, ...]:
    major, rest = divmod(number, 10000 if number >= 100000 else 1000)
    return (major, *divmod(rest, 100))


def subclass_instance(base: Any, *methods: Any) -> Any:
    """Implement one of TensorRT's callback interfaces, which exist only once it is imported."""
    members = {method.__name__: method for method in methods}
    members["__init__"] = lambda self: base.__init__(self)
    return type(base)(base.__name__, (base,), members)()
