"""The answering end of one connection, and what is kept so that its next request costs no parsing."""

import socket
from typing import Any, Callable, Dict, List, Optional, Set

from jetfleet_client import wire
from jetfleet_client.channel import LATENCY, Channel, Memory, PacketTooLong, pack, tensors_in
from jetfleet_runtime.backend import Backend, Tensors
from jetfleet_runtime.faults import BAD_INPUT, Fault


class Peer:
    def __init__(self, connection: socket.socket, trusted: bool, admitted: bool) -> None:
        self.channel, self.trusted, self.admitted = Channel(connection), trusted, admitted
        self.calls: Dict[bytes, Any] = {}  # by packet; they point into the shared memory
        self.touched: Set[str] = set()
        self.waiting = False  # for a reply
        self.call: Any = None  # the request that waits or runs; nothing more is read until it is answered
        self.paused = False  # it is left out of the poll until then
        self._unlocks: Dict[Memory, Optional[Callable[[], None]]] = {}

    def receive(self) -> bytes:
        before = self.channel.theirs
        try:
            packet = self.channel.receive().tobytes()
        except PacketTooLong as error:
            self.waiting = True
            raise Fault(BAD_INPUT, str(error)) from None
        finally:
            if self.channel.theirs is not before:
                self._forget(before)
        self.waiting = True
        return packet

    def read(self, packet: bytes) -> wire.Frame:
        try:
            header, layout = wire.parse_header(packet)
        except wire.BadFrame as error:
            raise Fault(BAD_INPUT, str(error)) from None
        return header, tensors_in(self.channel.theirs, layout)

    def room_for(self, layout: wire.Layout) -> Tensors:
        before = self.channel.ours
        places = self.channel.room_for(layout)
        if self.channel.ours is not before:
            self._forget(before)
        return places

    def lock_pages(self, backend: Backend) -> bool:
        """Page-lock both ends' memory. Return whether that was possible."""
        memories = [memory for memory in (self.channel.ours, self.channel.theirs) if memory]
        for memory in memories:
            if memory not in self._unlocks:
                self._unlocks[memory] = backend.lock_pages(memory.view)
        return all(self._unlocks[memory] for memory in memories)

    def send(self, text: bytes, latency_ms: float = 0) -> None:
        self.channel.send(LATENCY.pack(latency_ms) + text)
        self.waiting = False

    def reply(self, header: wire.Header, tensors: Optional[Tensors] = None) -> None:
        self.room_for(wire.layout_of(tensors or {}))
        self.send(pack(header, self.channel.write(tensors or {})))

    def refuse(self, fault: Fault) -> None:
        self.reply({"error": fault.kind, "message": str(fault)[:4000]})

    def close(self) -> List[Callable[[], None]]:
        """Return the functions that unlock its memory."""
        unlocks, self._unlocks = [unlock for unlock in self._unlocks.values() if unlock], {}
        self.calls.clear()
        self.channel.socket.close()
        self.call = self.channel.ours = self.channel.theirs = None
        return unlocks

    def _forget(self, memory: Optional[Memory]) -> None:
        self.calls.clear()
        unlock = self._unlocks.pop(memory, None) if memory else None
        if unlock:
            unlock()
