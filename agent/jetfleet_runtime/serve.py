"""The serving process. Its main thread reads and answers every request.

It waits for an engine only to load an active one that the agent has not prepared, as at the start.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Dict, List, Optional

from jetfleet_client import locations, wire
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Settings, Tensors
from jetfleet_runtime.calls import Call
from jetfleet_runtime.counts import Counts
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.models import Models
from jetfleet_runtime.peer import Peer
from jetfleet_runtime.probe import probe
from jetfleet_runtime.request_samples import RequestSamples
from jetfleet_runtime.scheduler import Scheduler
from jetfleet_runtime.workers import Workers

MAX_CONNECTIONS = 128  # each carries one request at a time, so this bounds the queue too
MAX_UNANSWERED = 32  # connections past the limit that are kept until they ask, to be told why they are refused
BACKLOG = 4096
ACCEPTED_AT_ONCE = 64
TICK_S = 0.2
LONGEST_SPIN_S = 0.0005
SPIN_FOR_FRAME_S = 0.003
KEPT_CALLS = 32
LOAD_DEADLINE_S = 240
LAST_ANSWERS_S = WATCHDOG_INTERVAL_S = 5
ALREADY_RUNNING = 3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Server:
    def __init__(self, settings: Settings, state_dir: str) -> None:
        self._stopping, self._deadline_s = False, settings.request_deadline_s
        self._probed, self._loader, self._counts = probe(settings), Workers(1, faults.UNLOADABLE), Counts()
        self._models = Models(state_dir, settings, self._probed, self._loader)
        self._scheduler = Scheduler(self._probed, self._models.crash_marker, self._ended, self._ask_again)
        self._samples = RequestSamples()
        self._peers: Dict[int, Peer] = {}
        self._poll = select.epoll()
        self._others: Dict[int, Any] = {}
        self._answered_at = self._spin_until = 0.0
        self._spin_after_answer, self._watchdog_due = False, 0.0
        self._models.sync()
        for workers in (self._loader, self._models.spares.worker, self._scheduler.workers):
            self._poll.register(workers.bell, select.EPOLLIN)
            self._others[workers.bell] = workers.collect
        self._listen(locations.inference_socket(state_dir), 0o660, trusted=False)
        self._listen(locations.control_socket(state_dir), 0o600, trusted=True)

    def stop(self, *_: object) -> None:
        self._stopping = True

    def run(self) -> None:
        _notify_systemd("READY=1")
        clock, ticked = time.perf_counter, 0.0
        while not self._stopping:
            self._turn()
            if clock() - ticked > TICK_S:
                ticked = clock()
                self._tick()
        self._scheduler.closed = True  # the clients that wait will ask the next process
        deadline = clock() + LAST_ANSWERS_S
        while self._scheduler.running and not self._models.crash_marker.sealed and clock() < deadline:
            self._turn()
        self._scheduler.abandon_all()

    def _turn(self) -> None:
        pause = self._scheduler.poll()
        if pause is None:
            pause = 0 if time.perf_counter() < self._spin_until else TICK_S
        elif pause:  # epoll counts in whole milliseconds
            select.select([self._poll], [], [], pause)
            pause = 0
        for descriptor, flags in self._poll.poll(pause, MAX_CONNECTIONS):
            peer = self._peers.get(descriptor)
            if peer is None:
                if descriptor in self._others:  # if not, it is a peer that was dropped in this very turn
                    self._others[descriptor]()
                    self._scheduler.start_waiting()
            elif peer.call and not (flags & select.EPOLLHUP and self._scheduler.cancel(peer.call)):
                self._poll.unregister(descriptor)  # the GPU may be using its memory
                peer.paused = True
            elif flags & select.EPOLLHUP:  # nobody waits for its request any more
                self._drop(peer)
            else:
                self._attend(peer, self._receive)

    def _tick(self) -> None:
        if self._scheduler.give_up_on_hung(self._deadline_s) or self._loader.stuck_for_s() > LOAD_DEADLINE_S:
            print("Restarting, because an engine does not finish running or loading.", file=sys.stderr)
            self.stop()
        if self._models.crash_marker.sealed:
            self.stop()
        self._models.shrink()
        self._samples.expire()
        if time.monotonic() > self._watchdog_due:
            self._watchdog_due = time.monotonic() + WATCHDOG_INTERVAL_S
            _notify_systemd("WATCHDOG=1")
            self._models.crash_marker.expire()

    def _listen(self, path: str, mode: int, trusted: bool) -> None:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with suppress(FileNotFoundError):
            os.unlink(path)
        with locations.short_address(path) as address:
            listener.bind(address)
        os.chmod(path, mode)
        listener.listen(BACKLOG)
        listener.setblocking(False)
        self._poll.register(listener, select.EPOLLIN)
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
            self._poll.register(connection, select.EPOLLIN)
            if not peer.admitted:
                self._attend(peer, self._receive)

    def _attend(self, peer: Peer, step: Callable[..., None], *arguments: Any) -> None:
        """Take one step for a connection. A fault is sent to it, and a connection that fails is dropped."""
        try:
            try:
                step(peer, *arguments)
            except Fault as fault:
                if fault.kind == faults.GPU_FAULT:  # a faulted CUDA context stays spoilt until its process ends
                    print("Restarting: {}".format(fault), file=sys.stderr)
                    self.stop()
                peer.refuse(fault)
                if not peer.admitted:
                    self._drop(peer)
        except BlockingIOError:
            if not peer.waiting:
                return  # its descriptor's number was another's when the event came
            self._drop(peer)
        except (OSError, EOFError, wire.BadFrame):
            self._drop(peer)

    def _receive(self, peer: Peer) -> None:
        packet, now = peer.receive(), time.perf_counter()
        if packet == wire.FRAME_FOLLOWS:
            self._spin_until, peer.waiting = now + SPIN_FOR_FRAME_S, False
            return
        # A caller that came straight back last time will again, and waking up would add to its wait.
        self._spin_after_answer, self._spin_until = now - self._answered_at < LONGEST_SPIN_S, 0
        call = peer.calls.get(packet)
        if call and call.current:
            self._submit(call)
        else:
            self._dispatch(peer, packet)

    def _dispatch(self, peer: Peer, packet: bytes) -> None:
        header, tensors = peer.read(packet)
        operation, name = header.get("op"), str(header.get("model"))
        if not peer.admitted and (operation in ("infer", "predict") or not peer.trusted):
            raise Fault("busy", "The serving process already has {} connections.".format(MAX_CONNECTIONS))
        if operation in ("infer", "predict"):
            model = self._models.running(name)
            if operation == "predict" and header.get("token") != model.token:
                raise Fault(wire.CHANGED, "Another version is active.")
            try:
                call = Call(model, peer, packet, header, tensors)
            except Fault as fault:
                self._counts.add_error(model, fault)
                raise
            self._submit(call)
        elif operation == "settings":
            settings, labels = self._models.settings(name)
            peer.reply(dict(settings, send_frame=name in self._samples.wanted), labels)
        elif operation == "models":
            peer.reply({"models": self._models.describe()})
        elif not (peer.trusted and self._control(peer, header, tensors)):
            raise Fault("unknown_operation", "This runtime has no operation {!r}.".format(operation))

    def _submit(self, call: Call) -> None:
        call.peer.call = call
        self._scheduler.submit(call)
        if self._samples.wanted and call.peer.call is call:
            self._samples.copy_inputs(call)

    def _ask_again(self, call: Call) -> None:
        """Put a request that waited through a swap to the version that serves now."""
        self._resume(call.peer)
        self._attend(call.peer, self._dispatch, call.packet)

    def _ended(self, call: Call, fault: Optional[Fault]) -> None:
        self._resume(call.peer)
        beside = self._stopping or any(other.model is not call.model for other in self._scheduler.running)
        if fault and fault.kind == faults.GPU_FAULT and beside:
            # It may be a neighbour's, so no client is told. Each asks the next process again.
            print("Restarting: {}".format(fault), file=sys.stderr)
            self.stop()
        else:
            self._attend(call.peer, self._answer, call, fault)

    def _answer(self, peer: Peer, call: Call, fault: Optional[Fault]) -> None:
        if fault:
            self._counts.add_error(call.model, fault)
            raise fault
        # Read first, since the client writes its next request as soon as it has this answer.
        around_ms = wire.TIMES_FORMAT.unpack(call.times.data) if call.times else ()
        thumbnail = call.thumbnail and bytes(call.thumbnail.data)
        wanted = call.model.identity[0] in self._samples.wanted
        # Counting can wait until the caller is on its way, unless its inputs are needed to tell whose fault a NaN is.
        count_first = call.model.finite.found_lately
        if count_first:
            self._counts.add_answer(call, around_ms, thumbnail)
        peer.send(call.answer.asking_for_frame() if wanted and not call.sample else call.answer.packet, call.latency_ms)
        if not count_first:
            self._counts.add_answer(call, around_ms, thumbnail)
        if wanted:
            self._samples.copy_answer(call)
        if len(peer.calls) >= KEPT_CALLS:
            peer.calls.clear()
        peer.calls[call.packet] = call
        self._answered_at = time.perf_counter()
        if self._spin_after_answer:
            self._spin_until = max(self._spin_until, self._answered_at + LONGEST_SPIN_S)

    def _resume(self, peer: Peer) -> None:
        if peer.paused:
            self._poll.register(peer.channel.socket, select.EPOLLIN)
        peer.call, peer.paused = None, False

    def _control(self, peer: Peer, header: wire.Header, tensors: Tensors) -> bool:
        operation, models = header.get("op"), self._models
        if operation == "sync":
            models.sync()
            self._counts.building = header.get("building", self._counts.building)
            models.spares.building = self._counts.building
            process = {"pid": os.getpid(), "fingerprint": self._probed.facts["fingerprint"]}
            requests = self._counts.from_applications
            peer.reply(dict(process, models=models.describe(interfaces=False), from_applications=requests))
        elif operation == "usage":
            peer.reply({"usage": self._counts.drain_usage()})
        elif operation == "taps":
            peer.reply(*self._counts.output_samples.drain(header["counted"], header["shares"]))
        elif operation == "sample":
            peer.reply(*self._samples.take(header["model"]))
        elif operation == "suspend":
            peer.touched.add(header["model"])
            models.suspend(header["model"], partial(self._prepared, peer, header["model"], None))
        elif operation == "prepare":
            peer.touched.add(header["model"])
            sample = {name: tensor._replace(data=bytearray(tensor.data)) for name, tensor in tensors.items()}
            models.prepare(header["model"], header["entry"], sample, partial(self._prepared, peer, header["model"]))
        else:
            return False
        self._scheduler.start_waiting()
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
        self._poll.unregister(descriptor)
        for unlock in self._peers.pop(descriptor).close():
            self._scheduler.workers.submit(unlock)  # the driver may wait in it for whatever the GPU is running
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
        sys.setswitchinterval(0.0002)  # so that a worker's Python holds no request up for the usual 5 ms
        # Dying in the middle of a load would mark that engine as fatal, so an early signal is kept for afterwards.
        early: List[int] = []
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: early.append(number))
        server = Server(settings, state_dir)
        for number in STOP_SIGNALS:
            signal.signal(number, server.stop)
        if early:
            server.stop()
        server.run()
    return 0


def _notify_systemd(state: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
