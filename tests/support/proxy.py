"""A bad link: a TCP proxy on loopback that can be slow, late, cut, dead or down."""

import math
import queue
import socket
import struct
import threading
import time
from contextlib import suppress

PIECE_BYTES = 16 << 10


class Proxy:
    """`rate_limit` is how many bytes may pass towards the device; `delay_s` is added to each round trip."""

    def __init__(self, port, rate_limit=math.inf, bits_per_s=math.inf, delay_s=0):
        self.rate_limit, self.bits_per_s, self.delay_s = rate_limit, bits_per_s, delay_s
        self.passed = self.returned = self._taken = 0  # towards the device, and from it
        self.down, self.attempts = False, []
        self._target, self._closed, self._sockets, self._dead = port, threading.Event(), [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
        self.cut()

    @property
    def waiting(self):
        """Bytes on their way to the device, if no connection has been lost."""
        return self._taken - self.passed

    def route(self, device):
        device.configure(broker=f"127.0.0.1:{self.port}")

    def cut(self):
        """With a reset."""
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError), end:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)

    def go_deaf(self):
        """Present connections stay open and carry nothing more, as when a NAT forgets them."""
        self._dead |= set(self._sockets)

    def _accept(self):
        while not self._closed.is_set():
            with suppress(OSError):
                near = self._listener.accept()[0]
                self.attempts.append(time.monotonic())
                if self.down:
                    near.close()
                else:
                    self._connect(near)

    def _connect(self, near):
        try:
            far = socket.create_connection(("127.0.0.1", self._target))
        except OSError:
            near.close()
            return
        self._sockets += [near, far]
        for source, sink in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line = queue.Queue(4096)
            threading.Thread(target=self._take, args=(source, line, sink is near), daemon=True).start()
            threading.Thread(target=self._give, args=(line, sink, sink is near), daemon=True).start()

    def _take(self, source, line, towards_device):
        free_at = 0
        with suppress(OSError):
            while data := source.recv(PIECE_BYTES if self.bits_per_s == math.inf else 1460):
                self._taken += len(data) * towards_device
                free_at = max(free_at, time.monotonic()) + 8 * len(data) / self.bits_per_s
                line.put((free_at + self.delay_s / 2, data))
        line.put((0, b""))

    def _give(self, line, sink, towards_device):
        while (piece := line.get())[1]:
            time.sleep(max(0, piece[0] - time.monotonic()) if sink.fileno() >= 0 else 0)
            while towards_device and self.passed > self.rate_limit and sink.fileno() >= 0:
                self._closed.wait(0.02)
            with suppress(OSError):
                if sink not in self._dead:
                    sink.sendall(piece[1])
                    self.passed += len(piece[1]) * towards_device
                    self.returned += len(piece[1]) * (not towards_device)
        with suppress(OSError):
            if sink not in self._dead:
                sink.shutdown(socket.SHUT_RDWR)
