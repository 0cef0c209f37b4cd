"""The running agent's last status, left in a file for `jetfleet-agent status`."""

import fcntl

from pydantic import ValidationError

from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.messages import Report


class Snapshot(Value):
    id: str
    running: bool = True
    connected: bool = False
    broker_error: str | None = None
    report: Report | None = None

    def write(self, layout: Layout) -> None:
        # No fsync: it changes often, and is worthless after a reboot.
        draft = layout.status.with_suffix(".new")
        draft.write_text(self.model_dump_json())
        draft.replace(layout.status)


def read_snapshot(layout: Layout) -> Snapshot | None:
    try:
        snapshot = Snapshot.model_validate_json(layout.status.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    return snapshot if _agent_is_running(layout) else snapshot.model_copy(update={"running": False, "connected": False})


def _agent_is_running(layout: Layout) -> bool:
    try:
        with layout.agent_lock.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
