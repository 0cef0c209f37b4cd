"""CUDA through ctypes on the driver, which needs no compiler and no NumPy."""

import ctypes
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import lru_cache
from typing import Any, Callable, Dict, Optional

from jetfleet_runtime.cuda.base import PINNED, Cuda, DeviceMemory, PinnedMemory
from jetfleet_runtime.faults import GPU_FAULT, OUT_OF_MEMORY, Fault

ERROR_OUT_OF_MEMORY, NOT_READY = 2, 600
MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76
STREAM_NON_BLOCKING = 1


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise Fault(GPU_FAULT, "The CUDA driver cannot be loaded: {}.".format(error)) from None
        self.device = c_int()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self.device), 0)

    def call(self, function: str, *arguments: Any) -> bool:
        """Return False if the answer is that the work is not ready."""
        status = getattr(self._library, function)(*arguments)
        if status and status != NOT_READY:
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            message = "{} failed: {} ({}).".format(function, (text.value or b"unknown error").decode(), status)
            raise Fault(OUT_OF_MEMORY if status == ERROR_OUT_OF_MEMORY else GPU_FAULT, message)
        return not status

    def has(self, function: str) -> bool:
        return hasattr(self._library, function)

    def describe_gpu(self) -> Dict[str, Any]:
        """Describe the GPU without making a context, which would cost a Jetson hundreds of MB."""
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), self.device)
        return {
            "gpu": name.value.decode(errors="replace"),
            "compute_capability": "{}.{}".format(self._attribute(CAPABILITY_MAJOR), self._attribute(CAPABILITY_MINOR)),
            "sm_count": self._attribute(MULTIPROCESSOR_COUNT),
        }

    def _attribute(self, number: int) -> int:
        value = c_int()
        self.call("cuDeviceGetAttribute", byref(value), number, self.device)
        return value.value


@lru_cache(maxsize=None)
def driver() -> Driver:
    return Driver()


@lru_cache(maxsize=None)
def _primary_context() -> c_void_p:
    context = c_void_p()
    driver().call("cuDevicePrimaryCtxRetain", byref(context), driver().device)
    return context


def _address_of(memory: memoryview) -> c_void_p:
    return c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))


def lock_pages(memory: memoryview) -> Optional[Callable[[], None]]:
    """Page-lock memory, and return a function that unlocks it from any thread.

    The Nano and TX2 cannot, and copy through a buffer instead.
    """

    def unlock() -> None:
        PINNED.give_back(len(memory))
        with suppress(Fault):
            driver().call("cuCtxSetCurrent", _primary_context())
            driver().call("cuMemHostUnregister", _address_of(memory))

    if not PINNED.take(len(memory)):
        return None
    try:
        driver().call("cuMemHostRegister_v2", _address_of(memory), c_size_t(len(memory)), 0)
    except Fault:
        PINNED.give_back(len(memory))
        return None
    return unlock


class DriverCuda(Cuda):
    def __init__(self) -> None:
        self._call, self._stream = driver().call, c_void_p()
        self.enter()
        self._call("cuStreamCreate", byref(self._stream), STREAM_NON_BLOCKING)
        self.stream = self._stream.value or 0

    def enter(self) -> None:
        self._call("cuCtxSetCurrent", _primary_context())

    def close(self) -> None:
        self._call("cuStreamDestroy_v2", self._stream)

    def borrow(self, memory: memoryview) -> PinnedMemory:
        return PinnedMemory(memory, _address_of(memory), lambda: None)

    def allocate(self, size: int) -> DeviceMemory:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return DeviceMemory(address.value, lambda: self._call("cuMemFree_v2", address))

    def allocate_pinned(self, size: int) -> PinnedMemory:
        address = c_void_p()
        self._call("cuMemHostAlloc", byref(address), c_size_t(size), 0)
        view = memoryview((ctypes.c_ubyte * size).from_address(address.value or 0)).cast("B")
        return PinnedMemory(view, address, lambda: self._call("cuMemFreeHost", address))

    def upload(self, device: DeviceMemory, host: PinnedMemory, size: int) -> None:
        self._call("cuMemcpyHtoDAsync_v2", c_uint64(device.address), host.handle, c_size_t(size), self._stream)

    def download(self, host: PinnedMemory, device: DeviceMemory, size: int) -> None:
        self._call("cuMemcpyDtoHAsync_v2", host.handle, c_uint64(device.address), c_size_t(size), self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def idle(self) -> bool:
        return self._call("cuStreamQuery", self._stream)
