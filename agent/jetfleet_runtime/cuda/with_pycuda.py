"""CUDA through pycuda."""

from typing import Any, Callable, Optional

from jetfleet_runtime.cuda.base import Cuda, DeviceMemory, PinnedMemory
from jetfleet_runtime.faults import GPU_FAULT, classed


def pycuda_problem() -> Optional[str]:
    try:
        import pycuda.driver

        if not hasattr(pycuda.driver.Device, "retain_primary_context"):
            return "this pycuda is too old to share TensorRT's context"
    except Exception as error:  # an old pycuda raises AttributeError under a new NumPy
        return "{}: {}".format(type(error).__name__, error)
    return None


class PyCuda(Cuda):
    def __init__(self) -> None:
        import pycuda.driver

        self._driver = pycuda.driver
        self._call(self._driver.init)
        self._context = self._call(self._driver.Device(0).retain_primary_context)
        self._context.push()
        self._stream = self._call(self._driver.Stream)
        self.stream = self._stream.handle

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

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._driver.Error as error:
            raise classed(str(error), GPU_FAULT) from None
