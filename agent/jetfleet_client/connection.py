"""The asking end of a connection to the serving process."""

import select
import socket
import time
from contextlib import suppress
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple

from jetfleet_client import wire
from jetfleet_client.channel import LATENCY, MAX_PACKET_BYTES, Channel, Memory, PacketTooLong, pack, tensors_in
from jetfleet_client.errors import BadInput, Unavailable, error_for
from jetfleet_client.locations import short_address

DISCONNECTED = "disconnected"
TIMED_OUT = "timed_out"
ENDED_DURING_REQUEST = "The serving process ended during the request."
# Being woken takes tens of microseconds, which counts only against answers as quick as this.
LONGEST_SPIN_S = 0.002
KEPT_LAYOUTS = 32


class Reply(NamedTuple):
    header: wire.Header
    tensors: Dict[str, wire.Tensor]  # in shared memory, until the next request
    arrays: Dict[str, Any]  # the views of them, once they are made

    def as_arrays(self) -> Dict[str, Any]:
        if not self.arrays:
            self.arrays.update((name, wire.to_array(tensor)) for name, tensor in self.tensors.items())
        return self.arrays


class Connection:
    """A connection that carries one request at a time."""

    def __init__(self, path: str, timeout: Optional[float], spin: bool = False) -> None:
        self.channel = Channel(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.layouts: Dict[Any, Any] = {}  # for the client's requests, which are laid out once
        self._timeout_ms = None if timeout is None else 1e3 * timeout
        self._spin, self._last_wait_s = spin, LONGEST_SPIN_S
        self._known: Tuple[bytes, Optional[Memory], Optional[Reply]] = (b"", None, None)
        try:
            self.channel.socket.settimeout(timeout)
            with short_address(path) as address:
                self.channel.socket.connect(address)
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise Unavailable("Too many connections are waiting for the serving process.", "busy") from None
            if isinstance(error, PermissionError):
                raise Unavailable(
                    "Not allowed to use {}. Add this user to the group jetfleet and log in again.".format(path),
                    "denied",
                ) from None
            raise Unavailable(
                "Nothing is serving at {}. Check `jetfleet-agent status`, or set JETFLEET_STATE_DIR to the "
                "agent's state folder.".format(path),
                DISCONNECTED,
            ) from None
        self.channel.socket.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self.channel.socket, select.POLLIN)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self.channel.socket.fileno() < 0

    def call(self, header: wire.Header, tensors: Optional[Mapping[str, wire.Tensor]] = None) -> wire.Frame:
        self.layouts.clear()  # the memory that they lie in may be replaced
        reply, _ = self.exchange(pack(header, self.channel.write(dict(tensors or {}))))
        return reply.header, {name: t._replace(data=bytearray(t.data)) for name, t in reply.tensors.items()}

    def use(self, memory: Optional[Memory]) -> None:
        self.layouts.clear()
        self.channel.use(memory)

    def room_for(self, layout: wire.Layout) -> List[Any]:
        """Return the arrays in which to write a request's tensors."""
        before = self.channel.ours
        places = [wire.to_array(tensor) for tensor in self.channel.room_for(layout).values()]
        if self.channel.ours is not before or len(self.layouts) >= KEPT_LAYOUTS:
            self.layouts.clear()
        return places

    def wake(self) -> None:
        """Have the serving process awake by the time that the request is sent."""
        if self._spin:
            with suppress(OSError):  # the request will meet it too
                self.channel.send(wire.FRAME_FOLLOWS)

    def exchange(self, packet: bytes) -> Tuple[Reply, float]:
        """Send a request. Return the reply, and the milliseconds that the model took."""
        channel = self.channel
        if len(packet) > MAX_PACKET_BYTES:
            raise BadInput(str(PacketTooLong()), "bad_input")
        try:
            channel.send(packet)
            self._await_reply()
            received = channel.receive()
            text, memory, reply = self._known
            if reply is None or memory is not channel.theirs or received[LATENCY.size :].tobytes() != text:
                text = received[LATENCY.size :].tobytes()
                header, layout = wire.parse_header(text)
                reply = Reply(header, tensors_in(channel.theirs, layout), {})
                self._known = (text, channel.theirs, reply)
        except BaseException as error:
            self.close()  # or a late answer would be taken for the next request's
            if isinstance(error, socket.timeout):
                raise Unavailable("The serving process did not answer in time.", TIMED_OUT) from None
            if isinstance(error, (OSError, EOFError, wire.BadFrame)):
                raise Unavailable(ENDED_DURING_REQUEST, DISCONNECTED) from None
            raise
        if "error" in reply.header:
            if reply.header["error"] == "busy":
                self.close()
            raise error_for(reply.header["error"], reply.header["message"])
        return reply, LATENCY.unpack_from(received)[0]

    def close(self) -> None:
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        self.abandon()

    def abandon(self) -> None:
        """Close this process's copy of the connection, without ending it for another process that shares it."""
        self.channel.socket.close()

    def _await_reply(self) -> None:
        poll, clock, ready = self._poll.poll, time.perf_counter, False
        sent = clock()
        if self._spin and self._last_wait_s < LONGEST_SPIN_S:
            while not ready and clock() - sent < LONGEST_SPIN_S:
                ready = bool(poll(0))
        if not (ready or poll(self._timeout_ms)):
            raise socket.timeout
        self._last_wait_s = clock() - sent
