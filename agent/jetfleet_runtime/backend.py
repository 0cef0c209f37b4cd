"""The interface that every backend has."""

from abc import ABC, abstractmethod
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from jetfleet_client.wire import Layout, Tensor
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


class Runner(ABC):
    """A loaded engine, and the memory that it needs. Use it from one thread at a time."""

    uses_graph = False

    @abstractmethod
    def infer(self, inputs: Tensors) -> Tensors:
        """Run the engine. Inputs and outputs have the ONNX model's names and types."""

    def bind(self, inputs: Tensors, place: Place) -> Optional[Callable[[], None]]:
        """Return a call that runs on whatever these inputs then hold and writes the outputs in place, if that is
        possible.
        """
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

    def lock_pages(self, memory: memoryview) -> Callable[[], None]:
        """Page-lock memory to speed up copies, where that applies. Return a function that unlocks it."""
        return lambda: None
