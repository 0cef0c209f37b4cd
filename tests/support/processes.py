"""Start jetfleet's programs as forks of a process that has imported them, which saves two seconds of CPU each time."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import time

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("jetfleet_agent.cli", "jetfleet_agent.daemon", "jetfleet_agent.remote.enrol"),
        *("jetfleet_server.app.daemon", "jetfleet_server.cli.main", "jetfleet_server.cli.server", __name__),
    ]
)
_lock = threading.Lock()  # multiprocessing polls all its children whenever one starts, and that is not thread-safe


class Forked:
    """Runs `python -m MODULE ARGUMENTS`, with the part of Popen's interface that the tests use."""

    def __init__(self, module, arguments, env, output, errors):
        self._process = _context.Process(target=_main, args=(module, arguments, dict(env), output, errors))
        with _lock:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _lock:
            return self._process.exitcode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.pid, timeout)
            time.sleep(0.01)
        return status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(module, arguments, env, output, errors):
    for descriptor, path in ((1, output), (2, errors)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
