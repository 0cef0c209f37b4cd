"""Follow the document's actions and upgrades in the agent's loop, and ask the root helper for each step."""

import logging
import os
import time
from contextlib import suppress

from pydantic import ValidationError

from jetfleet_agent.config import Config
from jetfleet_agent.operations.exchange import Heartbeat, HelperRequest, Journal, publish
from jetfleet_agent.operations.release_download import ReleaseDownload
from jetfleet_agent.rules import operations as rules
from jetfleet_agent.rules.operations import Baseline, Decision, Situation
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.work.download import Downloader
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.operations import (
    ACTION,
    DONE,
    HELPER,
    UPGRADE,
    Operation,
    OperationStatus,
    capability_for,
)
from jetfleet_protocol.program import installed_version
from jetfleet_protocol.status import FAILED, SERVING
from jetfleet_protocol.storage import write_atomically

log = logging.getLogger(__name__)

ASK_AGAIN_S = 5
QUEUED = OperationStatus(state="queued", detail="Waiting for another operation.")
UP_TO_DATE = OperationStatus(state=DONE, output="It runs this version already.")


class Begun(Value):
    operation: Operation
    before: dict[str, Baseline]


class Baselines(Value):
    begun: tuple[Begun, ...] = ()  # the latest last


def capabilities(config: Config) -> tuple[str, ...]:
    if not config.helper_dir.is_dir():
        return ()
    return (HELPER, *[UPGRADE] * config.upgrades, *(capability_for(ACTION, name) for name in config.actions))


class Operations:
    def __init__(self, layout: Layout, config: Config, downloader: Downloader) -> None:
        self._layout, self._config, self._journal = layout, config, Journal(config.helper_dir)
        self._download = ReleaseDownload(layout.releases, downloader, config.retry_delay_s)
        self._version, self._has_helper = installed_version(), config.helper_dir.is_dir()
        self._asked: tuple[object, float] = (None, 0)
        self._last: dict[str, OperationStatus] = {}
        self._begun: dict[str, Begun] = {}
        with suppress(FileNotFoundError, ValidationError):
            stored = Baselines.model_validate_json(layout.baselines.read_bytes())
            self._begun = {each.operation.id: each for each in stored.begun}

    def follow(self, desired: Desired | None, situation: Situation, may_download: bool) -> dict[str, OperationStatus]:
        """Take one operation a step further, and return the status of each."""
        wanted = {operation.id: operation for operation in desired.operations} if desired else {}
        # The latest is reported also when its rollout has been stopped meanwhile, since it ran nevertheless.
        latest = {each.operation.id: each.operation for each in list(self._begun.values())[-1:]}
        decisions = {name: self._decide(each, name in wanted, situation) for name, each in (latest | wanted).items()}
        self._last = {name: decision.status for name, decision in decisions.items() if decision}
        # Checking may take for ever, so it holds others up only while its rollout waits for it.
        busy = any(
            decision.status.state in (*rules.UNDER_WAY, *["checking"] * (name in wanted))
            for name, decision in decisions.items()
            if decision and not decision.step
        )
        for name in (name for name, status in self._last.items() if busy and status == UP_TO_DATE):
            self._last[name] = QUEUED  # the operation under way may be about to replace this version
        steps = [(wanted[name], decision.step) for name, decision in decisions.items() if decision and decision.step]
        fetch = next((operation.file for operation, step in steps if step == "download" and may_download), None)
        self._download.follow(fetch, {operation.file.sha256 for operation in wanted.values() if operation.file})
        request = HelperRequest()
        for operation, step in (each for each in steps if each[1] != "download"):
            if busy or request.operation:
                self._last[operation.id] = QUEUED
                continue
            serving = tuple(rules.baselines(situation.models))
            request = HelperRequest(operation=operation.id, run=step == "run", serving=serving)
            if request.run and self._asked[0] != (request, desired and desired.position):
                self._note_baselines(operation, wanted, situation)
        self._ask(request, desired)
        if any(operation.kind == UPGRADE for operation in (latest | wanted).values()) and busy:
            self._beat(situation)
        return self._last

    def _decide(self, operation: Operation, wanted: bool, situation: Situation) -> Decision | None:
        if not wanted and (last := self._last.get(operation.id)) and last.final:
            return Decision(last)
        progress = self._journal.read(operation.id)
        if progress and progress.state != "installed":
            before = begun.before if (begun := self._begun.get(operation.id)) else {}
            return Decision(rules.after_start(operation, progress, before, situation))
        if not wanted:
            return None
        if operation.kind == UPGRADE and operation.name == self._version:
            return Decision(UP_TO_DATE)
        if failure := rules.refusal(operation, self._config, self._version):
            return Decision(OperationStatus(state=FAILED, failure=failure))
        downloaded = bool(operation.file and self._download.has(operation.file))
        decision = rules.before_start(operation, progress is not None, downloaded, situation)
        if decision.step == "download":
            return decision._replace(status=decision.status.model_copy(update={"detail": self._download.detail}))
        return decision

    def _note_baselines(self, operation: Operation, wanted: dict[str, Operation], situation: Situation) -> None:
        log.info("Asking the helper for %s", operation)
        begun = {name: each for name, each in self._begun.items() if name in wanted and name != operation.id}
        begun[operation.id] = Begun(operation=operation, before=rules.baselines(situation.models))
        self._begun = begun
        with suppress(OSError):  # an action may be the remedy for a full disk
            write_atomically(self._layout.baselines, Baselines(begun=tuple(begun.values())).model_dump_json().encode())

    def _ask(self, request: HelperRequest, desired: Desired | None) -> None:
        """The helper is shown each new document too, so that an older one cannot be put to it later."""
        what, now = (request, desired and desired.position), time.monotonic()
        is_due = what != self._asked[0] or (request.operation and now - self._asked[1] > ASK_AGAIN_S)
        is_used = self._config.upgrades or self._config.actions or self._asked[0] is None
        if is_due and is_used and self._has_helper:
            publish(self._layout.helper_request, request)
            self._asked = (what, now)

    def _beat(self, situation: Situation) -> None:
        serving = [name for name, status in situation.models.items() if status.state == SERVING]
        heartbeat = Heartbeat(
            version=self._version,
            pid=os.getpid(),
            at=time.monotonic(),
            connected=situation.online,
            serving=tuple(serving),
        )
        publish(self._layout.heartbeat, heartbeat)
