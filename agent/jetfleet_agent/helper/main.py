"""One run of the helper. systemd starts it at boot, and whenever the agent leaves a request."""

import logging
import os
import signal
from pathlib import Path

from pydantic import ValidationError

from jetfleet_agent.config import Config, load_config
from jetfleet_agent.helper import actions, untrusted
from jetfleet_agent.helper.trust import current_document
from jetfleet_agent.helper.upgrades import Upgrade
from jetfleet_agent.host.system import local_time
from jetfleet_agent.operations.exchange import HelperRequest, Journal
from jetfleet_agent.rules.operations import UNDER_WAY, Progress, refusal
from jetfleet_agent.rules.switching import not_yet
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.operations import ACTION, Operation, operation_failure
from jetfleet_protocol.program import installed_version
from jetfleet_protocol.status import FAILED
from jetfleet_protocol.storage import exclusive

log = logging.getLogger(__name__)


def run_helper(layout: Layout, settings: Path) -> None:
    request = _take_request(layout)
    config = _own_settings(settings)
    # At a shutdown, an action that caused it must still be recorded. A handler is not inherited, as ignoring would be.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with exclusive(config.helper_dir / "lock", "helper"):
        journal = Journal(config.helper_dir)
        is_free = _settle(journal, layout)
        document = current_document(config.helper_dir, layout)
        if not (is_free and request.operation):
            return
        if document is None:
            cause = "The root helper cannot verify the device's document, so it does nothing."
            remedy = "If it was enrolled again by hand, run `sudo systemd/install --token TOKEN --force` there."
            if journal.read(request.operation) is None:
                journal.write(
                    request.operation, Progress(state=FAILED, failure=operation_failure("refused", cause, remedy))
                )
        elif operation := next((each for each in document.operations if each.id == request.operation), None):
            _carry_out(journal, layout, config, operation, request)


def _carry_out(journal: Journal, layout: Layout, config: Config, operation: Operation, request: HelperRequest) -> None:
    progress = journal.read(operation.id)
    if progress and progress.state != "installed":
        return
    if failure := refusal(operation, config, installed_version()):
        journal.write(operation.id, Progress(state=FAILED, failure=failure))
        return
    upgrade = Upgrade(journal, layout, operation.id)
    # Another upgrade may have removed it since.
    if operation.kind != ACTION and not (progress and Path(progress.new_release, "complete").exists()):
        upgrade.install(operation)
    elif not request.run or not_yet(operation, local_time()):
        return
    elif untrusted.is_held(layout.switch_lock):
        log.info("The application has taken the switch lock meanwhile")
    elif progress:
        upgrade.try_out(operation, progress, request.serving, config.upgrade_deadline_s)
    else:
        actions.run_action(journal, operation, config.actions[operation.name])


def _settle(journal: Journal, layout: Layout) -> bool:
    """Conclude what was cut off. Return whether something new may begin."""
    is_free = True
    for name, progress in journal.everything().items():
        if progress.state in ("running", "rebooting"):
            is_free &= actions.settle(journal, name, progress)
        elif progress.state in UNDER_WAY:
            Upgrade(journal, layout, name).settle(progress)
            is_free = False  # the request may be from the agent that has just been replaced
    return is_free


def _take_request(layout: Layout) -> HelperRequest:
    content = untrusted.read(layout.helper_request)
    layout.helper_request.unlink(missing_ok=True)
    try:
        return HelperRequest.model_validate_json(content)
    except ValidationError:
        return HelperRequest()


def _own_settings(path: Path) -> Config:
    for each in (path.resolve(), path.resolve().parent):
        if not each.exists() or each.stat().st_uid != os.geteuid() or each.stat().st_mode & 0o022:
            raise JetfleetError(
                f"{each} must exist, and only the helper's own user may be able to change it.",
                "Run the installer again, which mends that.",
            )
    return load_config(path)
