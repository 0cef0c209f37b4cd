"""The serving process. One thread reads requests and runs them, so none waits for a hand-over or a swap's lock."""

import fcntl
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any, Dict, Optional

from jetfleet_client import locations, wire
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Settings, Tensors
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.loader import Loader
from jetfleet_runtime.models import Models
from jetfleet_runtime.peer import Peer
from jetfleet_runtime.probe import probe
from jetfleet_runtime.requests import Requests

MAX_CONNECTIONS = 128  # each carries one request at a time, so this bounds the queue too
MAX_UNANSWERED = 32  # connections past the limit that are kept until they ask, to be told why they are refused
BACKLOG = 4096
ACCEPTED_AT_ONCE = 64
TICK_S = 0.2
LONGEST_SPIN_S = 0.0005
WATCHDOG_INTERVAL_S = 5
ALREADY_RUNNING = 3


class Server:
    def __init__(self, settings: Settings, state_dir: str) -> None:
        self._stopping = False
        self._probed, self._loader = probe(settings), Loader()
        self._models = Models(state_dir, self._probed, self._loader)
        self._requests = Requests(self._models, self._probed)
        self._models.sync()
        self._peers: Dict[int, Peer] = {}
        # The agent's commands, finished loads, new connections and refusals wait for one inference at most.
        self._poll, self._first = select.epoll(), select.epoll()
        self._poll.register(self._first, select.EPOLLIN)
        self._first.register(self._loader.bell, select.EPOLLIN)
        self._others: Dict[int, Any] = {self._loader.bell: self._loader.collect}
        self._listen(locations.inference_socket(state_dir), 0o660, trusted=False)
        self._listen(locations.control_socket(state_dir), 0o600, trusted=True)

    def stop(self, *_: object) -> None:
        self._stopping = True

    def run(self) -> None:
        _notify_systemd("READY=1")
        poll, clock, peers = self._poll.poll, time.perf_counter, self._peers
        notified = idle_since = clock()
        spinning = False
        while not self._stopping:
            # A caller that came straight back last time will again, and waking up would add to its wait.
            events = poll(0 if spinning and clock() - idle_since < LONGEST_SPIN_S else TICK_S, MAX_CONNECTIONS)
            if events:
                spinning = clock() - idle_since < LONGEST_SPIN_S
                for descriptor, flags in events:
                    if len(events) > 1 or descriptor not in peers:
                        self._attend_first()
                    if descriptor in peers and flags & select.EPOLLHUP:  # nobody waits for its request any more
                        self._drop(peers[descriptor])
                    elif descriptor in peers:
                        self._attend(peers[descriptor])
                idle_since = clock()
            if clock() - notified > WATCHDOG_INTERVAL_S:
                _notify_systemd("WATCHDOG=1")
                notified = clock()
                if self._loader.hung:
                    print("Restarting, because an engine does not finish loading.", file=sys.stderr)
                    self.stop()

    def _attend_first(self) -> None:
        for _ in range(2):  # a connection that the first pass accepts has usually sent its command already
            for descriptor, _ in self._first.poll(0, MAX_CONNECTIONS):
                if descriptor in self._peers:
                    self._attend(self._peers[descriptor])
                elif descriptor in self._others:
                    self._others[descriptor]()

    def _listen(self, path: str, mode: int, trusted: bool) -> None:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with suppress(FileNotFoundError):
            os.unlink(path)
        with locations.short_address(path) as address:
            listener.bind(address)
        os.chmod(path, mode)
        listener.listen(BACKLOG)
        listener.setblocking(False)
        self._first.register(listener, select.EPOLLIN)
        self._others[listener.fileno()] = partial(self._accept, listener, trusted)

    def _accept(self, listener: socket.socket, trusted: bool) -> None:
        for _ in range(ACCEPTED_AT_ONCE):
            try:
                connection = listener.accept()[0]
            except OSError:
                return
            connection.setblocking(False)  # a peer that does not read its replies is dropped, never waited for
            others = [peer for peer in self._peers.values() if peer.trusted == trusted]
            unanswered = [peer for peer in others if not peer.admitted]
            if len(unanswered) >= MAX_UNANSWERED:
                self._drop(unanswered[0])
            peer = Peer(connection, trusted, admitted=len(others) - len(unanswered) < MAX_CONNECTIONS)
            self._peers[connection.fileno()] = peer
            self._queue_of(peer).register(connection, select.EPOLLIN)
            if not peer.admitted:
                self._attend(peer)

    def _queue_of(self, peer: Peer) -> "select.epoll":
        return self._first if peer.goes_first else self._poll

    def _attend(self, peer: Peer) -> None:
        try:
            try:
                packet = peer.receive()
                if not self._requests.repeat(peer, packet):
                    self._dispatch(peer, packet)
            except Fault as fault:
                peer.refuse(fault)
                if not peer.admitted:
                    self._drop(peer)
                if fault.kind == faults.GPU_FAULT:  # a faulted CUDA context stays spoilt until its process ends
                    print("Restarting: {}".format(fault), file=sys.stderr)
                    self.stop()
        except BlockingIOError:
            if not peer.waiting:
                return  # its descriptor's number was another's when the event came
            self._drop(peer)
        except (OSError, EOFError, wire.BadFrame):
            self._drop(peer)

    def _dispatch(self, peer: Peer, packet: bytes) -> None:
        header, tensors = peer.read(packet)
        operation = header.get("op")
        if not peer.admitted and (operation == "infer" or not peer.trusted):
            raise Fault("busy", "The serving process already has {} connections.".format(MAX_CONNECTIONS))
        if operation == "infer":
            if peer.goes_first:
                self._first.unregister(peer.channel.socket)
                self._poll.register(peer.channel.socket, select.EPOLLIN)
                peer.goes_first = False
            self._requests.first(peer, packet, str(header.get("model")), tensors)
        elif operation == "models":
            peer.reply({"models": self._models.describe()})
        elif not (peer.trusted and self._control(peer, header, tensors)):
            raise Fault("unknown_operation", "This runtime has no operation {!r}.".format(operation))

    def _control(self, peer: Peer, header: wire.Header, tensors: Tensors) -> bool:
        operation, models = header.get("op"), self._models
        if operation == "sync":
            models.sync()
            self._requests.building = header.get("building", self._requests.building)
            process = {"pid": os.getpid(), "fingerprint": self._probed.facts["fingerprint"]}
            requests = self._requests.from_applications
            peer.reply(dict(process, models=models.describe(interfaces=False), from_applications=requests))
        elif operation == "usage":
            peer.reply({"usage": self._requests.drain_usage()})
        elif operation == "taps":
            peer.reply(*self._requests.output_samples.drain(header["counted"], header["shares"]))
        elif operation == "suspend":
            peer.touched.add(header["model"])
            models.suspend(header["model"])
            peer.reply({})
        elif operation == "prepare":
            peer.touched.add(header["model"])
            sample = {name: tensor._replace(data=bytearray(tensor.data)) for name, tensor in tensors.items()}
            models.prepare(header["model"], header["entry"], sample, partial(self._prepared, peer, header["model"]))
        else:
            return False
        return True

    def _prepared(self, peer: Peer, name: str, fault: Optional[Fault]) -> None:
        try:
            peer.refuse(fault) if fault else peer.reply({})
        except OSError:
            self._models.release(name)
        if fault and fault.kind == faults.GPU_FAULT:
            self.stop()

    def _drop(self, peer: Peer) -> None:
        descriptor = peer.channel.socket.fileno()
        self._queue_of(peer).unregister(descriptor)
        self._peers.pop(descriptor).close()
        # An agent that dies in mid-swap must not leave a model unloaded.
        for name in peer.touched:
            self._models.release(name)


def serve(settings: Settings, state_dir: str) -> int:
    with open(os.path.join(state_dir, "run", "serve.lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Another serving process is already using {}.".format(state_dir), file=sys.stderr)
            return ALREADY_RUNNING
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)  # for the agent, should this process hang
        sys.setswitchinterval(0.0002)  # so that the loader's Python holds no request up for the usual 5 ms
        server = Server(settings, state_dir)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.stop)
        server.run()
    return 0


def _notify_systemd(state: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
