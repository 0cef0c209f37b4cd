"""CUDA through pycuda."""

import threading
from functools import lru_cache
from typing import Any, Callable, Optional

from jetfleet_runtime.cuda.base import Cuda, DeviceMemory, PinnedMemory
from jetfleet_runtime.cuda.driver import STREAM_NON_BLOCKING
from jetfleet_runtime.faults import GPU_FAULT, classed


def pycuda_problem() -> Optional[str]:
    try:
        import pycuda.driver

        if not hasattr(pycuda.driver.Device, "retain_primary_context"):
            return "this pycuda is too old to share TensorRT's context"
    except Exception as error:  # an old pycuda raises AttributeError under a new NumPy
        return "{}: {}".format(type(error).__name__, error)
    return None


_thread = threading.local()


@lru_cache(maxsize=None)
def _primary_context() -> Any:
    """Return one context object for all threads, since pycuda frees memory only under the object that allocated it."""
    import pycuda.driver

    pycuda.driver.init()
    return pycuda.driver.Device(0).retain_primary_context()


class PyCuda(Cuda):
    def __init__(self) -> None:
        import pycuda.driver

        self._driver = pycuda.driver
        self.enter()
        self._stream = self._call(self._driver.Stream, STREAM_NON_BLOCKING)
        self.stream = self._stream.handle

    def enter(self) -> None:
        if not getattr(_thread, "entered", False):
            self._call(_primary_context).push()
            _thread.entered = True

    def close(self) -> None:
        self._stream = None

    def borrow(self, memory: memoryview) -> PinnedMemory:
        return PinnedMemory(memory, memory, lambda: None)

    def allocate(self, size: int) -> DeviceMemory:
        allocation = self._call(self._driver.mem_alloc, size)
        return DeviceMemory(int(allocation), allocation.free)

    def allocate_pinned(self, size: int) -> PinnedMemory:
        array = self._call(self._driver.pagelocked_empty, size, "uint8")
        return PinnedMemory(memoryview(array), array, array.base.free)

    def upload(self, device: DeviceMemory, host: PinnedMemory, size: int) -> None:
        self._call(self._driver.memcpy_htod_async, device.address, host.handle[:size], self._stream)

    def download(self, host: PinnedMemory, device: DeviceMemory, size: int) -> None:
        self._call(self._driver.memcpy_dtoh_async, host.handle[:size], device.address, self._stream)

    def synchronize(self) -> None:
        self._call(self._stream.synchronize)

    def idle(self) -> bool:
        return bool(self._call(self._stream.is_done))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._driver.Error as error:
            raise classed(str(error), GPU_FAULT) from None
