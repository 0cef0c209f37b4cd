"""One end of a connection to the serving process: small packets on a socket, and tensors in shared memory.

Each end writes tensors into memory of its own making, and passes its descriptor along whenever that memory is new.
The kernel frees it once both ends are gone, however they went.
"""

import array
import ctypes
import fcntl
import json
import mmap
import os
import socket
import struct
from typing import Any, Dict, List, Optional, Sequence, Tuple

from jetfleet_client import wire
from jetfleet_client.wire import BadFrame, Header, Layout, Tensor

MAX_PACKET_BYTES = 160 << 10
ALIGNMENT = 256
LATENCY = struct.Struct("<d")  # leads each reply, so that the rest can be the same bytes every time

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_GET_SEALS, F_SEAL_SHRINK = 1033, 1034, 2
_DESCRIPTOR_BYTES = socket.CMSG_SPACE(array.array("i").itemsize)
# Linux's numbers, and not the names in `socket`, so that the package still imports on an operator's Mac.
_CLOSE_ON_EXEC, _TRUNCATED, _NO_SIGNAL = 0x40000000, 0x20, 0x4000


class PacketTooLong(BadFrame):
    def __init__(self) -> None:
        super().__init__(
            "The names and shapes in a request may take {} KiB. Check the names of the model and its inputs.".format(
                MAX_PACKET_BYTES >> 10
            )
        )


class Memory:
    """A mapping of shared memory. It is unmapped when the last view of it is freed."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        try:
            self.size = os.fstat(descriptor).st_size
            # Memory that its maker could shrink would kill whoever reads it.
            if not fcntl.fcntl(descriptor, F_GET_SEALS) & F_SEAL_SHRINK or self.size > 2 * wire.MAX_TENSOR_BYTES:
                raise ValueError("it is unsealed or too large")
            self.view = memoryview(mmap.mmap(descriptor, self.size))
        except (OSError, ValueError) as error:
            raise BadFrame("The shared memory cannot be used: {}.".format(error)) from None

    @classmethod
    def of_size(cls, size: int) -> "Memory":
        library = ctypes.CDLL(None, use_errno=True)  # os.memfd_create needs Python 3.8
        descriptor = library.memfd_create(b"jetfleet", MFD_CLOEXEC | MFD_ALLOW_SEALING)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "Cannot make shared memory")
        os.ftruncate(descriptor, max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE)
        fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)
        return cls(descriptor)

    @classmethod
    def for_layout(cls, layout: Layout) -> "Memory":
        return cls.of_size(_spans(layout)[1])

    def __del__(self, close: Any = os.close) -> None:  # at exit, the module's names may be gone
        close(self._descriptor)

    def fileno(self) -> int:
        return self._descriptor


def _spans(layout: Layout) -> Tuple[List[Tuple[int, int]], int]:
    spans, end = [], 0
    for _, dtype, shape in layout:
        start = -(-end // ALIGNMENT) * ALIGNMENT
        end = start + wire.byte_count(dtype, shape)
        spans.append((start, end))
    return spans, end


def tensors_in(memory: Optional[Memory], layout: Layout) -> Dict[str, Tensor]:
    spans, size = _spans(layout)
    if layout and (memory is None or size > memory.size):
        raise BadFrame("The tensors do not fit the shared memory.")
    view = memory.view if memory else memoryview(b"")
    return {name: Tensor(dtype, shape, view[start:end]) for (name, dtype, shape), (start, end) in zip(layout, spans)}


def pack(header: Header, layout: Layout = ()) -> bytes:
    return json.dumps(dict(header, tensors=layout)).encode()


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.ours: Optional[Memory] = None
        self.theirs: Optional[Memory] = None
        self._unsent = False
        self._packet = memoryview(bytearray(MAX_PACKET_BYTES))

    def use(self, memory: Optional[Memory]) -> None:
        self.ours, self._unsent = memory, memory is not None

    def room_for(self, layout: Layout) -> Dict[str, Tensor]:
        """Return where to write these tensors. The memory only grows, so a steady load allocates nothing."""
        size = _spans(layout)[1]
        if size > wire.MAX_TENSOR_BYTES:
            raise BadFrame("The tensors exceed {} MiB.".format(wire.MAX_TENSOR_BYTES >> 20))
        if layout and (self.ours is None or size > self.ours.size):
            self.use(Memory.of_size(max(size, min(self.ours.size * 3 // 2, wire.MAX_TENSOR_BYTES) if self.ours else 0)))
        return tensors_in(self.ours, layout)

    def write(self, tensors: Dict[str, Tensor]) -> Layout:
        layout = wire.layout_of(tensors)
        for place, tensor in zip(self.room_for(layout).values(), tensors.values()):
            place.data[:] = tensor.data
        return layout

    def send(self, packet: bytes) -> None:
        if self._unsent and self.ours:
            rights: Sequence[Any] = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [self.ours.fileno()]))]
            self.socket.sendmsg([packet], rights, _NO_SIGNAL)
            self._unsent = False
        else:
            self.socket.send(packet, _NO_SIGNAL)

    def receive(self) -> memoryview:
        """Receive a packet, which is valid until the next call. Raise EOFError once the other end is gone."""
        size, rights, flags, _ = self.socket.recvmsg_into([self._packet], _DESCRIPTOR_BYTES, _CLOSE_ON_EXEC)
        for _, _, data in rights:
            first, *more = array.array("i", data)
            for descriptor in more:
                os.close(descriptor)
            self.theirs = Memory(first)
        if not size:
            raise EOFError
        if flags & _TRUNCATED:
            raise PacketTooLong
        return self._packet[:size]
