"""What TensorRT needs from CUDA."""

import os
import threading
from abc import ABC, abstractmethod
from typing import Any, Callable, NamedTuple, Optional


class DeviceMemory(NamedTuple):
    address: int
    free: Callable[[], Any]


class PinnedMemory(NamedTuple):
    view: memoryview
    handle: Any  # whatever the implementation copies from
    free: Callable[[], Any]


class Budget:
    """A number of bytes that threads take from and give back."""

    def __init__(self, limit: int) -> None:
        self._left, self._lock = limit, threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._left
            self._left -= size * fits
        return fits

    def give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


# A Jetson takes page-locked memory from the RAM that the GPU and the applications share. Past this limit, copies go
# through ordinary memory and are only slower.
PINNED = Budget(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16)


class Cuda(ABC):
    """One stream in the primary context, which is the one that TensorRT uses."""

    stream: int

    @abstractmethod
    def enter(self) -> None:
        """Make the context current on this thread, for good."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def borrow(self, memory: memoryview) -> PinnedMemory:
        """Wrap memory that belongs to the caller, to copy to and from.

        That works whether or not its pages are locked.
        """

    @abstractmethod
    def allocate(self, size: int) -> DeviceMemory: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> PinnedMemory: ...

    @abstractmethod
    def upload(self, device: DeviceMemory, host: PinnedMemory, size: int) -> None: ...

    @abstractmethod
    def download(self, host: PinnedMemory, device: DeviceMemory, size: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def idle(self) -> bool:
        """Say whether the stream has done all its work, without waiting."""


class Buffer:
    """One tensor's device memory, and pinned host memory once a copy goes through it.

    They only grow, so a steady load allocates nothing.
    """

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self.capacity = self._pinned = 0
        self._device: Optional[DeviceMemory] = None
        self._host: Optional[PinnedMemory] = None

    @property
    def device(self) -> DeviceMemory:
        if self._device is None:
            raise RuntimeError("The buffer has not been reserved.")
        return self._device

    def reserve(self, size: int) -> int:
        """Return the device address of at least this many bytes. Even an empty tensor needs an address."""
        if self._device is None or size > self.capacity:
            larger = self._cuda.allocate(max(size, 1))  # first, since other requests rely on the old one if this fails
            self.free()
            self._device, self.capacity = larger, max(size, 1)
        return self._device.address

    def upload(self, data: Any) -> int:
        address = self.reserve(len(data))
        if len(data):
            host = self._staging()
            host.view[: len(data)] = data
            self._cuda.upload(self.device, host, len(data))
        return address

    def download(self, size: int) -> memoryview:
        """Start a copy to the host.

        The view holds the bytes once the stream is synchronised, and until the next use.
        """
        if not (size and self._device):
            return memoryview(b"")
        host = self._staging()
        self._cuda.download(host, self._device, size)
        return host.view[:size]

    def free(self) -> None:
        for memory in (self._device, self._host):
            if memory:
                memory.free()
        PINNED.give_back(self._pinned)
        self._device, self._host, self._pinned, self.capacity = None, None, 0, 0

    def _staging(self) -> PinnedMemory:
        if self._host is None:
            if self._pinned or PINNED.take(self.capacity):
                self._pinned = self.capacity
                self._host = self._cuda.allocate_pinned(self.capacity)
            else:
                self._host = self._cuda.borrow(memoryview(bytearray(self.capacity)))
        return self._host
