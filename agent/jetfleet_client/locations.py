"""Where the agent keeps its state, and so where its sockets are."""

import os
from contextlib import contextmanager
from typing import Iterator, Tuple

SYSTEM_STATE_DIR = "/var/lib/jetfleet-agent"


def default_state_dir() -> str:
    chosen = os.environ.get("JETFLEET_STATE_DIR")
    if chosen:
        return chosen
    if os.geteuid() == 0 or os.path.isdir(SYSTEM_STATE_DIR):
        return SYSTEM_STATE_DIR
    return os.path.expanduser("~/.local/state/jetfleet-agent")


def inference_socket(state_dir: str) -> str:
    return os.path.join(state_dir, "run", "infer.sock")


def control_socket(state_dir: str) -> str:
    return os.path.join(state_dir, "run", "control.sock")


def picture_socket(state_dir: str) -> str:
    """Return the socket on which the agent decodes compressed pictures."""
    return os.path.join(state_dir, "run", "pictures.sock")


def kernel_verdict(state_dir: str) -> str:
    return os.path.join(state_dir, "kernels.json")


def hang_note(state_dir: str) -> str:
    """Return the file that the agent keeps while the serving process does not answer, for the next one to find."""
    return os.path.join(state_dir, "run", "hung")


def switch_lock(state_dir: str) -> str:
    return os.path.join(state_dir, "run", "switch.lock")


def together_locks(state_dir: str) -> Tuple[str, str]:
    """Return the lock that a client passes to enter `together`, and the one that it holds while it is inside."""
    return os.path.join(state_dir, "run", "together-door.lock"), os.path.join(state_dir, "run", "together.lock")


def serving_versions(state_dir: str) -> str:
    return os.path.join(state_dir, "run", "versions.json")


@contextmanager
def short_address(path: str) -> Iterator[str]:
    """A socket's address holds 107 bytes, so reach it through a descriptor of its folder."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield "/proc/self/fd/{}/{}".format(folder, os.path.basename(path))
    finally:
        os.close(folder)
