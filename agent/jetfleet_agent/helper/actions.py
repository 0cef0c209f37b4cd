"""Run an action at most once, and tell a reboot that it asked for from a power cut."""

import logging
import os
from pathlib import Path

from jetfleet_agent.config import ActionConfig
from jetfleet_agent.helper.commands import ENVIRONMENT, LAST_BYTES, systemctl
from jetfleet_agent.host.commands import run_command
from jetfleet_agent.host.system import boot_id
from jetfleet_agent.operations.exchange import Journal
from jetfleet_agent.rules.operations import Progress
from jetfleet_protocol.operations import DONE, Operation, operation_failure
from jetfleet_protocol.status import FAILED

log = logging.getLogger(__name__)

REMEDY = "Read its output. Then run it again, if it is safe to repeat."


def run_action(journal: Journal, operation: Operation, action: ActionConfig) -> None:
    progress = journal.write(operation.id, Progress(state="running", boot=_this_boot()))
    log.info("Running %s", operation)
    if action.command:
        environment = ENVIRONMENT | {"HOME": os.path.expanduser("~")}
        ended = run_command(action.command, environment, action.deadline_s, LAST_BYTES)
        progress = progress.but("running", exit_status=ended.exit_status, output=ended.output)
        if ended.problem:
            failure = operation_failure("action_failed", f"{action.command[0]} {ended.problem}.", REMEDY)
            journal.write(operation.id, progress.but(FAILED, failure=failure))
            return
    is_stopping = systemctl("is-system-running").output.strip() == "stopping"  # the command itself has rebooted
    journal.write(operation.id, progress.but("rebooting" if action.reboot or is_stopping else DONE))
    if action.reboot and not is_stopping:
        ended = systemctl("reboot")
        if ended.problem and systemctl("is-system-running").output.strip() != "stopping":
            cause = f"`systemctl reboot` {ended.problem}. {ended.output}".strip()
            journal.write(operation.id, progress.but(FAILED, failure=operation_failure("action_failed", cause, REMEDY)))


def settle(journal: Journal, name: str, progress: Progress) -> bool:
    """Conclude an action that an earlier run of the helper left. Return False while its reboot is still to come."""
    if progress.state == "running":
        cause = "The device lost power or was stopped while the action ran, so its result is unknown."
        failure = operation_failure("unknown", cause, "Look at the device. The action is not repeated by itself.")
        journal.write(name, progress.but(FAILED, failure=failure))
    elif progress.boot == _this_boot():
        return False
    else:
        journal.write(name, progress.but(DONE))
    return True


def _this_boot() -> str:
    # A container has its host's boot id, so the start time of its first process counts too.
    return f"{boot_id()} {Path('/proc/1/stat').read_text().rpartition(')')[2].split()[19]}"
