"""CUDA graphs, which launch all of an engine's kernels in one call. pycuda has no API for them."""

from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Callable, Optional

from jetfleet_runtime.cuda.driver import driver
from jetfleet_runtime.faults import Fault

THREAD_LOCAL = 1  # so that another thread may load or free an engine meanwhile


class Graph:
    def __init__(self, executable: c_void_p, stream: c_void_p) -> None:
        self._call, self._executable, self._stream = driver().call, executable, stream

    def launch(self) -> None:
        self._call("cuGraphLaunch", self._executable, self._stream)

    def free(self) -> None:
        self._call("cuGraphExecDestroy", self._executable)


def capture(stream: int, enqueue: Callable[[], bool]) -> Optional[Graph]:
    """Capture work as a graph without running it. Return None if it cannot be captured."""
    call, handle, graph, executable = driver().call, c_void_p(stream), c_void_p(), c_void_p()
    try:
        call("cuStreamBeginCapture_v2", handle, THREAD_LOCAL)
        try:
            enqueued = enqueue()
        finally:
            call("cuStreamEndCapture", handle, byref(graph))
        if not enqueued:
            return None
        if driver().has("cuGraphInstantiateWithFlags"):
            call("cuGraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(0))
        else:  # before CUDA 11.4
            call("cuGraphInstantiate", byref(executable), graph, None, None, c_size_t(0))
        return Graph(executable, handle)
    except Fault:
        return None
    finally:
        if graph:
            call("cuGraphDestroy", graph)
