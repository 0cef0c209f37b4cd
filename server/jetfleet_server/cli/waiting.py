"""Following a rollout or a rebuild to its end."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.https import ServerUnreachable
from jetfleet_protocol.status import Failure
from jetfleet_server.cli.output import console, note, table
from jetfleet_server.rules.outcomes import PENDING, QUEUED, RUNNING, SUCCEEDED
from jetfleet_server.rules.wording import counted, some
from jetfleet_server.schemas import Campaign, TargetView

C = TypeVar("C", bound=Campaign)

LONGEST_PAUSE_S = 2.0
SHOWN_DEVICES = 15


def follow(campaign: C, refresh: Callable[[], C], timeout_s: float) -> C:
    """Until it ends or the time is up. A server that restarts meanwhile is waited for."""
    started, terminal, told = time.monotonic(), console(stderr=True), ""
    with Live(console=terminal, transient=True, auto_refresh=False) as live:
        while campaign.state == RUNNING and (waited := time.monotonic() - started) < timeout_s:
            time.sleep(min(LONGEST_PAUSE_S, 0.1 + waited / 20))
            try:
                campaign = refresh()
                headline = tally(campaign)
            except ServerUnreachable:
                headline = "The server does not answer; still trying."
            if terminal.is_terminal:
                live.update(_picture(campaign, headline), refresh=True)
            elif headline != told and campaign.state == RUNNING:
                note(told := headline)
    return campaign


def tally(campaign: Campaign) -> str:
    return ", ".join(f"{count} {state}" for state, count in sorted(campaign.counts.items()))


def activity(target: TargetView) -> str:
    if target.state in (QUEUED, PENDING) and not target.online:
        return "offline"
    return f"{target.model}:{target.status}" if target.status else ""


def explain(campaign: Campaign) -> str:
    """Failures by cause and platform, each once with its remedy, then what is still awaited."""
    failed: dict[tuple[Failure, str | None], list[str]] = defaultdict(list)
    waiting: dict[str, list[str]] = defaultdict(list)
    for target in campaign.devices:
        update = target.status.update if target.status and target.state in (QUEUED, PENDING) else None
        if failure := target.failure or (update and update.failure):
            failed[failure.model_copy(update={"attempts": 1}), target.platform].append(target.device)
        if target.state in (QUEUED, PENDING):
            doing = (update.detail if update.state == "blocked" else update.state) if update else None
            waiting[(doing or target.state) if target.online else "offline"].append(target.device)
    lines = [
        f"{counted(len(devices), 'device')} on {platform} ({some(devices)}):\n  {failure.cause}\n  {failure.remedy}"
        for (failure, platform), devices in failed.items()
    ]
    return "\n".join([*lines, *(f"Still pending ({why}): {some(devices)}" for why, devices in waiting.items())])


def require_success(campaign: Campaign, title: str) -> None:
    if campaign.state != SUCCEEDED:
        state = "is still running, and goes on without this command" if campaign.state == RUNNING else campaign.state
        raise JetfleetError(f"{title} {state}: {tally(campaign)}.\n{explain(campaign)}")


def _picture(campaign: Campaign, headline: str) -> RenderableType:
    open_targets = [target for target in campaign.devices if target.state in (QUEUED, PENDING)]
    shown = sorted(open_targets, key=lambda target: (not target.online, target.state))[:SHOWN_DEVICES]
    bar = ProgressBar(total=len(campaign.devices), completed=len(campaign.devices) - len(open_targets), width=40)
    return Group(bar, "", headline, table(["", ""], [(target.device, activity(target)) for target in shown]))
