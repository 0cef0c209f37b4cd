"""The serving process: a thread for each connection, and the main thread alone on the GPU."""

import fcntl
import os
import queue
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Set, Tuple

from jetfleet_client import locations, wire
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Settings, Tensors
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.models import Models
from jetfleet_runtime.probe import probe

MAX_CONNECTIONS = 128  # each carries one request at a time, so this bounds the queue too
TICK_S = 0.2
WATCHDOG_INTERVAL_S = 5
ALREADY_RUNNING = 3


class Server:
    def __init__(self, settings: Settings, state_dir: str) -> None:
        self._jobs: "queue.Queue[Tuple[Callable[[], Any], Future[Any]]]" = queue.Queue()
        self._stopping = False
        self._probed = probe(settings)
        self._models = Models(state_dir, self._probed)
        self._models.sync()
        self._listen(locations.inference_socket(state_dir), 0o660, trusted=False)
        self._listen(locations.control_socket(state_dir), 0o600, trusted=True)

    def stop(self, *_: object) -> None:
        self._stopping = True

    def run(self) -> None:
        _notify_systemd("READY=1")
        notified = time.monotonic()
        while not self._stopping:
            with suppress(queue.Empty):
                work, future = self._jobs.get(timeout=TICK_S)
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
            if time.monotonic() - notified > WATCHDOG_INTERVAL_S:
                _notify_systemd("WATCHDOG=1")
                notified = time.monotonic()

    def _on_main_thread(self, work: Callable[[], Any]) -> Any:
        future: "Future[Any]" = Future()
        self._jobs.put((work, future))
        return future.result()

    def _listen(self, path: str, mode: int, trusted: bool) -> None:
        listener = socket.socket(socket.AF_UNIX)
        with suppress(FileNotFoundError):
            os.unlink(path)
        with locations.short_address(path) as address:
            listener.bind(address)
        os.chmod(path, mode)
        listener.listen(MAX_CONNECTIONS)
        threading.Thread(target=self._accept, args=(listener, trusted), daemon=True).start()

    def _accept(self, listener: socket.socket, trusted: bool) -> None:
        places = threading.Semaphore(MAX_CONNECTIONS)

        def attend(connection: socket.socket) -> None:
            try:
                self._converse(connection, trusted)
            finally:
                places.release()

        while places.acquire():
            threading.Thread(target=attend, args=(listener.accept()[0],), daemon=True).start()

    def _converse(self, connection: socket.socket, trusted: bool) -> None:
        touched: Set[str] = set()
        with suppress(OSError, EOFError, wire.BadFrame), connection, connection.makefile("rwb") as stream:
            while True:
                header, tensors = wire.read_frame(stream)
                if trusted and "model" in header:
                    touched.add(header["model"])
                try:
                    reply = self._on_main_thread(partial(self._control if trusted else self._answer, header, tensors))
                except Exception as error:
                    fault = faults.as_fault(error, faults.RUN_FAILED)
                    reply = {"error": fault.kind, "message": str(fault)}, {}
                wire.write_frame(stream, *reply)
                if reply[0].get("error") == faults.GPU_FAULT:
                    # A faulted CUDA context stays spoilt until its process ends.
                    print("Restarting after {}: {}".format(header.get("model"), reply[0]["message"]), file=sys.stderr)
                    self.stop()
        # An agent that dies in mid-swap must not leave a model unloaded.
        for name in touched:
            self._on_main_thread(partial(self._models.release, name))

    def _answer(self, header: wire.Header, tensors: Tensors) -> wire.Frame:
        if header.get("op") == "infer":
            return self._models.infer(str(header.get("model")), tensors)
        if header.get("op") == "models":
            return {"models": self._models.describe()}, {}
        raise Fault("unknown_operation", "This runtime has no operation {!r}.".format(header.get("op")))

    def _control(self, header: wire.Header, tensors: Tensors) -> wire.Frame:
        operation = header.get("op")
        if operation == "sync":
            self._models.sync()
            self._models.building = header.get("building", self._models.building)
            process = {"pid": os.getpid(), "fingerprint": self._probed.facts["fingerprint"]}
            return dict(process, models=self._models.describe()), {}
        if operation == "usage":
            return {"usage": self._models.drain_usage()}, {}
        if operation == "prepare":
            self._models.prepare(header["model"], header["entry"], tensors)
        elif operation == "suspend":
            self._models.suspend(header["model"])
        else:
            return self._answer(header, tensors)
        return {}, {}


def serve(settings: Settings, state_dir: str) -> int:
    with open(os.path.join(state_dir, "run", "serve.lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Another serving process is already using {}.".format(state_dir), file=sys.stderr)
            return ALREADY_RUNNING
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)  # for the agent, should this process hang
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
