"""What both programs do alike: report errors, log, stop on a signal and answer to systemd."""

import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version

from jetfleet_protocol.errors import JetfleetError

# Not str.isprintable(), which also refuses joiners, no-break spaces and emoji that are newer than this Python.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
HELP_FLAGS = {"help_option_names": ["--help", "-h"]}


def installed_version() -> str:
    return version("jetfleet")


def run_command_line(app: Callable[[], object]) -> None:
    """Exit with status 1 and one message, never a traceback, on what a user can mend."""
    try:
        app()
    except JetfleetError as error:
        sys.exit(f"error: {printable(str(error))}")
    except OSError as error:
        if error.filename is None:
            sys.exit(f"error: {error}")
        sys.exit(f"error: {error.filename}: {error.strerror}. Check the path, its permissions and the free space.")


def printable(text: str) -> str:
    """Keep a terminal from acting on control characters in text that came from elsewhere."""
    return _CONTROL.sub("\ufffd", text)


def has_control_characters(text: str) -> bool:
    return bool(_CONTROL.search(text) or re.search("[\t\n\u2028\u2029]", text))


def one_line(text: str) -> str:
    """Collapse line breaks, tabs and plain spaces. No-break and ideographic spaces inside it stay as they are."""
    return re.sub("[ \t]+", " ", " ".join(text.splitlines())).strip()


def start_logging() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for chatty in ("alembic", "apscheduler", "httpx"):
        logging.getLogger(chatty).setLevel(logging.ERROR)


class Rarely:
    """A rate limit for log lines: each cause once a minute, and at most ten causes, so that a flood fills no log."""

    def __init__(self) -> None:
        self._told_at: dict[str, float] = {}

    def __call__(self, cause: str) -> bool:
        now = time.monotonic()
        self._told_at = {other: at for other, at in self._told_at.items() if now - at < 60}
        if due := cause not in self._told_at and len(self._told_at) < 10:
            self._told_at[cause] = now
        return due


def on_first_signal(action: Callable[[], None], *more_signals: signal.Signals) -> None:
    """Act on the first signal, and ignore later ones, so that an impatient second one cannot cut the clean-up short."""
    numbers, first = (signal.SIGINT, signal.SIGTERM, *more_signals), threading.Lock()

    def handle(*_: object) -> None:
        if first.acquire(blocking=False):  # a second signal can interrupt this very handler
            for number in numbers:
                signal.signal(number, signal.SIG_IGN)
            action()

    for number in numbers:
        signal.signal(number, handle)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    # A handler that set the event itself could deadlock on the lock that an interrupted wait holds.
    on_first_signal(threading.Thread(target=stop.set).start)
    return stop


@cache
def claim_systemd_socket() -> str | None:
    """Take systemd's socket out of the environment, so that no child can speak in this program's name."""
    for name in ("WATCHDOG_PID", "WATCHDOG_USEC"):
        os.environ.pop(name, None)
    return os.environ.pop("NOTIFY_SOCKET", None)


def notify_systemd(state: str) -> None:
    if address := claim_systemd_socket():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
