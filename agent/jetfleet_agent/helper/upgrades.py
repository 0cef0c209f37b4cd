"""Try a new release of the agent, and go back unless it connects and serves in time.

The helper runs from the old release until the new one has passed, and each step is recorded before it is taken. So
whatever is cut off, the next start of the helper can go back.
"""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from jetfleet_agent.helper import releases, untrusted
from jetfleet_agent.helper.commands import ENVIRONMENT, LAST_BYTES, systemctl
from jetfleet_agent.helper.releases import AGENT, RUNTIME, UpgradeFailed
from jetfleet_agent.host.commands import run_command
from jetfleet_agent.operations.exchange import Heartbeat, Journal
from jetfleet_agent.rules.operations import Progress
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.operations import DONE, Operation, operation_failure
from jetfleet_protocol.status import FAILED

log = logging.getLogger(__name__)

STEADY_S = 10
SILENT_S = 5  # without a heartbeat, after which it must be steady afresh
POLL_S = 0.1
STOP_DEADLINE_S = 40
NEEDS_BUNDLE = "If a wheel needs packages that the device lacks, push a bundle from systemd/bundle."


class Upgrade:
    def __init__(self, journal: Journal, layout: Layout, name: str) -> None:
        self._journal, self._layout, self._name = journal, layout, name

    def install(self, operation: Operation) -> None:
        assert operation.file
        progress = self._record(Progress(state="installing"))
        try:
            release = releases.install(self._layout.releases / operation.file.sha256, operation.file, operation.name)
        except (UpgradeFailed, OSError) as error:
            failure = operation_failure("not_installed", f"It could not be installed. {error}", NEEDS_BUNDLE)
            releases.remove_unused()
            self._record(progress.but(FAILED, failure=failure))
        else:
            self._record(progress.but("installed", new_release=str(release)))

    def try_out(self, operation: Operation, progress: Progress, models: Collection[str], deadline_s: float) -> None:
        old, new = releases.linked("current"), Path(progress.new_release)
        replaces_serving, replaced = not releases.serve_alike(old, new), False
        progress = progress.but("trying", old_release=str(old))
        try:
            self._prepare_state(old, "drop")
            self._record(progress)
            _stop_agent()
            self._prepare_state(old, "keep")
            releases.use(new)
            systemctl("start", "--no-block", AGENT)
            deadline, output = time.monotonic() + deadline_s, "Serving was not interrupted."
            if replaces_serving:  # only for an agent that has come up, so that a broken one costs no frame
                self._await(operation.name, (), deadline, STEADY_S)
                deadline += self._await_release_of_hold(deadline_s)
                began, replaced = time.monotonic(), True
                systemctl("restart", RUNTIME, deadline_s=deadline_s)
                self._await(operation.name, models, deadline, 0)
                output = f"The serving process was replaced, and served again within {time.monotonic() - began:.1f} s."
            self._await(operation.name, models, deadline, STEADY_S)
        except (UpgradeFailed, OSError) as error:
            verb = "could not be tried: " * isinstance(error, OSError)
            self._go_back(progress, f"Agent {operation.name} {verb}{error}", replaced)
            return
        self._finish(self._record(progress.but("confirming", output=output)))

    def settle(self, progress: Progress) -> None:
        """Conclude an upgrade that an earlier run of the helper left."""
        if progress.state == "installing":
            self._journal.forget(self._name)
        elif progress.state == "confirming":
            self._finish(progress)
        else:
            self._go_back(progress, "The device lost power or was stopped before the new agent had passed.", True)

    def _finish(self, progress: Progress) -> None:
        releases.confirm(Path(progress.new_release), Path(progress.old_release))
        with suppress(UpgradeFailed):
            self._as_agent(Path(progress.old_release), "drop")
        self._record(progress.but(DONE))

    def _go_back(self, progress: Progress, cause: str, restart_serving: bool) -> None:
        if progress.state != "going_back":
            said = run_command(["journalctl", "-qn8", "-ocat", "-u", AGENT], ENVIRONMENT, STOP_DEADLINE_S, LAST_BYTES)
            failure = operation_failure(
                "went_back", f"{cause} The device went back.", "Its output has the end of the new agent's log."
            )
            progress = self._record(progress.but("going_back", failure=failure, output=said.output))
        _stop_agent()
        releases.use(old := Path(progress.old_release))
        try:
            self._as_agent(old, "restore")
        except UpgradeFailed as error:  # the old agent may well run without it
            log.error("The state folder could not be restored: %s", error)
        systemctl("reset-failed", AGENT, RUNTIME)
        if restart_serving:
            systemctl("restart", RUNTIME)
        systemctl("start", "--no-block", AGENT)
        releases.remove_unused()
        self._record(progress.but(FAILED))

    def _await(self, version: str, models: Collection[str], deadline: float, steady_s: float) -> None:
        """Wait until one run of the new agent has been connected, with these models serving, for `steady_s`."""
        began, first, problem = time.monotonic(), None, "did not start."
        while (now := time.monotonic()) < deadline + (steady_s if first else 0):
            beat = self._heartbeat()
            if not (beat and beat.version == version and beat.at > began):
                first = None
            elif now - beat.at > SILENT_S:
                first, problem = None, "crashed or hung."
            elif not beat.connected:
                first, problem = None, "did not connect to the server."
            elif down := [name for name in models if name not in beat.serving]:
                first, problem = None, f"did not serve {', '.join(down)} again."
            else:
                first, problem = first if first and first.pid == beat.pid else beat, "did not stay up."
                if beat.at - first.at >= steady_s:
                    return
            time.sleep(POLL_S)
        raise UpgradeFailed(problem)

    def _await_release_of_hold(self, limit_s: float) -> float:
        """Return how long it took."""
        began = time.monotonic()
        while untrusted.is_held(self._layout.switch_lock):
            if time.monotonic() - began > limit_s:
                raise UpgradeFailed("needs a new serving process, and the application held the switch lock.")
            time.sleep(POLL_S)
        return time.monotonic() - began

    def _heartbeat(self) -> Heartbeat | None:
        with suppress(ValidationError):
            return Heartbeat.model_validate_json(untrusted.read(self._layout.heartbeat))
        return None

    def _as_agent(self, release: Path, step: str) -> None:
        """Root writes nothing in the state folder."""
        command = [f"{release}/bin/jetfleet-agent", "before-upgrade", step, "--state-dir", str(self._layout.root)]
        releases.run("runuser", "-u", "jetfleet", "--", *command)

    def _prepare_state(self, release: Path, step: str) -> None:
        try:
            self._as_agent(release, step)
        except UpgradeFailed as error:
            raise UpgradeFailed(f"was not tried, since the state folder could not be copied. {error}") from None

    def _record(self, progress: Progress) -> Progress:
        log.info("The upgrade is %s", progress.state.replace("_", " "))
        return self._journal.write(self._name, progress)


def _stop_agent() -> None:
    if systemctl("stop", AGENT, deadline_s=STOP_DEADLINE_S).problem:
        systemctl("kill", "--signal=KILL", AGENT)
        systemctl("stop", AGENT)
