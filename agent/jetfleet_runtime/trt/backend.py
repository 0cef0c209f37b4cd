"""TensorRT as a backend."""

import ctypes
import hashlib
import os
from functools import lru_cache
from typing import Any, Callable, Dict, Optional, Sequence

from jetfleet_runtime.backend import PLAN_FILE, Backend, BuildJob, Built, Progress, Runner
from jetfleet_runtime.cuda.base import Cuda
from jetfleet_runtime.cuda.driver import DriverCuda, driver, lock_pages
from jetfleet_runtime.cuda.with_pycuda import PyCuda, pycuda_problem
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.interface import Interface
from jetfleet_runtime.trt.builder import build
from jetfleet_runtime.trt.release import Release
from jetfleet_runtime.trt.runner import TensorRtRunner


class TensorRtBackend(Backend):
    def __init__(self, plugins: Sequence[str]) -> None:
        self._release = Release()
        self._plugins = [_load_plugin(path) for path in plugins]

    def describe(self) -> Dict[str, Any]:
        problems: Dict[str, str] = {}
        facts: Dict[str, Any] = {"version": self._release.version, "plugins": self._plugins, "problems": problems}
        try:
            facts.update(driver().describe_gpu())
        except Fault as fault:
            problems["no_gpu"] = str(fault)
        library = ".".join(map(str, self._release.library_version() or ()))
        facts["library_version"] = library
        # NVIDIA pairs bindings with libraries of another patch level, so only major and minor must agree.
        if library and library.split(".")[:2] != self._release.version.split(".")[:2]:
            problems["library_mismatch"] = "The binding is {}, but it loaded libnvinfer {}.".format(
                self._release.version, library
            )
        facts["pycuda_problem"] = pycuda_problem()
        facts["cuda_through"] = "driver" if facts["pycuda_problem"] else "pycuda"
        return facts

    def build(self, job: BuildJob, progress: Progress) -> Built:
        return build(self._release, job, lru_cache(maxsize=None)(new_stream), progress)

    def load(self, folder: str, interface: Interface) -> Runner:
        with open(os.path.join(folder, PLAN_FILE), "rb") as file:
            plan = file.read()
            # A Jetson's GPU cannot always take memory back from the page cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return TensorRtRunner(self._release, new_stream(), plan, interface)

    def lock_pages(self, memory: memoryview) -> Optional[Callable[[], None]]:
        return lock_pages(memory)


def new_stream() -> Cuda:
    return DriverCuda() if pycuda_problem() else PyCuda()


def _load_plugin(path: str) -> str:
    """Load a plugin library.

    Return a name that changes with its content, so that engines which use it are built again.
    """
    try:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        with open(path, "rb") as library:
            return "{}@{}".format(os.path.basename(path), hashlib.sha256(library.read()).hexdigest()[:12])
    except OSError as error:
        raise Fault("plugin_failed", "A plugin library does not load: {}.".format(error)) from None
