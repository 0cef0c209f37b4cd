"""The interface that every backend has."""

from abc import ABC, abstractmethod
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from jetfleet_client.vision.settings import Preprocessing, Table
from jetfleet_client.wire import Layout, Tensor, layout_of
from jetfleet_runtime.interface import Interface, Profile

PLAN_FILE = "plan"

Tensors = Dict[str, Tensor]
Place = Callable[[Layout], Tensors]  # gives memory for outputs of these shapes
Progress = Callable[[str, Optional[float]], None]  # a phase, and the share of it that is done


class Settings(NamedTuple):
    backend: str
    root: str = "/"  # where /etc and /sys are
    plugins: Sequence[str] = ()
    site: Optional[str] = None
    request_deadline_s: float = 240
    overlap_bytes: int = 0  # the memory that further copies of engines may take
    kernels: str = ""  # names this release's kernels in the agent's verdict on them


class BuildJob(NamedTuple):
    onnx: str
    folder: str  # where the plan goes
    precision: str = "fp32"
    graph_precision: str = "fp32"
    keep_fp32: Sequence[str] = ()
    has_external_weights: bool = False
    profiles: Sequence[Profile] = ()
    workspace_bytes: int = 1 << 30
    tactic_bytes: Optional[int] = None
    dla_core: Optional[int] = None
    library_tactics: bool = False
    timing_cache: Optional[str] = None
    new_timing_cache: Optional[str] = None
    samples: Optional[str] = None
    calibration_cache: Optional[str] = None


class Built(NamedTuple):
    precision: str  # obtained, which may not be what was asked for
    notes: List[str]


class Picture(NamedTuple):
    """How the kernels make the engine's inputs from a request's one tensor, which is a frame."""

    input: str
    inputs: Tensors  # only their types and shapes; any but `input` is filled with constants
    color: str
    preprocessing: Preprocessing
    table: Optional[Table]  # from which only the candidates are wanted
    threshold: float


class Bound:
    """A request that is tied to one runner, and runs on whatever its inputs then hold. This kind copies the outputs."""

    direct = False  # the GPU itself reads the inputs and writes the outputs

    def __init__(self, runner: "Runner", inputs: Tensors, place: Place, picture: Optional[Picture]) -> None:
        self.outputs: Tensors = {}
        self._runner, self._inputs, self._place, self._picture = runner, inputs, place, picture

    def run(self) -> None:
        outputs = self._runner.infer(self._inputs, self._picture)
        self.outputs = self._place(layout_of(outputs))
        for name, place in self.outputs.items():
            place.data[:] = outputs[name].data

    def start(self) -> bool:
        """Start a run without waiting for it. Return False, having done nothing, if that is not possible."""
        return False

    def finished(self) -> bool:
        """Say whether the run that was started has ended."""
        raise NotImplementedError


class Runner(ABC):
    """A loaded engine, and the memory that it needs. Use it from one thread at a time."""

    uses_graph = False

    @abstractmethod
    def infer(self, inputs: Tensors, picture: Optional[Picture] = None) -> Tensors:
        """Run the engine. Inputs and outputs have the ONNX model's names and types."""

    def bind(self, inputs: Tensors, place: Place, picture: Optional[Picture]) -> Bound:
        return Bound(self, inputs, place, picture)

    def takes_frames(self, input_name: str) -> bool:
        return False

    def copy_bytes(self) -> Optional[int]:
        """Return the memory that a second runner of this engine would take, or None if one would not help."""
        return None

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backend(ABC):
    """A library that builds and runs engines. Making one raises ImportError if the library is missing or broken."""

    @abstractmethod
    def describe(self) -> Dict[str, Any]:
        """Versions and hardware, with `problems`: text by code, for whatever stops this backend from working."""

    @abstractmethod
    def build(self, job: BuildJob, progress: Progress) -> Built: ...

    @abstractmethod
    def load(self, folder: str, interface: Interface) -> Runner: ...

    def lock_pages(self, memory: memoryview) -> Optional[Callable[[], None]]:
        """Page-lock memory to speed up copies. Return a function that unlocks it, or None if it cannot be locked."""
        return None
