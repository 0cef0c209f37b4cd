"""Following a rollout or a rebuild to its end."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.https import ServerUnreachable
from jetfleet_protocol.status import Failure
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.output import console, note, print_json, say, table
from jetfleet_server.schemas.rollout_state import RUNNING, STAGED, SUCCEEDED, UNDER_WAY
from jetfleet_server.schemas.rollouts import ProgressView, TargetView

C = TypeVar("C", bound=ProgressView)

LONGEST_PAUSE_S = 2.0
SHOWN_DEVICES = 15
SHOWN_LINES = 8
UNREACHABLE = "The server does not answer; still trying."


def follow(
    view: C,
    refresh: Callable[[], C],
    goes_on: Callable[[C], bool],
    timeout_s: float,
    picture: Callable[[C], RenderableType],
    hint: Callable[[C], str] = lambda _: "",
) -> C:
    """Poll while it goes on and there is time. A server that restarts meanwhile is waited for."""
    started, terminal, told = time.monotonic(), console(stderr=True), ""
    with Live(console=terminal, transient=True, auto_refresh=False) as live:
        while goes_on(view) and (waited := time.monotonic() - started) < timeout_s:
            time.sleep(min(LONGEST_PAUSE_S, 0.1 + waited / 20))
            try:
                view = refresh()
                headline = "\n".join([f"{view.stage}: {count_states(view)}", *_shortfalls(view)])
            except ServerUnreachable:
                headline = UNREACHABLE
            if terminal.is_terminal:
                live.update(Group(picture(view), *[headline] * (headline == UNREACHABLE)), refresh=True)
            elif headline != told and goes_on(view):
                note("\n".join(filter(None, [told := headline, hint(view)])))
    if goes_on(view) and timeout_s:
        note(f"Stopped waiting after {timeout_s:g} s.")
    return view


def conclude(view: ProgressView, goal: str | None, as_json: bool, advice: str = "", timed_out: bool = False) -> None:
    """Report how a wait has ended. It is a success only if the devices are seen in the state that was waited for."""
    if as_json:
        print_json(view)
    if goal is None:
        return
    state = view.state.replace("_", " ")
    code = "timeout" if timed_out else "waiting" if view.state in UNDER_WAY and view.state != goal else "failed"
    if view.state != goal:
        state = "still running, and goes on without this command" if view.state == RUNNING else state
        state = "staged, so its devices do not serve it yet" if view.state == STAGED else state
        headline = f"{view.title} {'' if state == 'failed' else 'is '}{state}: {count_states(view)}."
        raise JetfleetError("\n".join(filter(None, [headline, view.reason, explain(view), advice])), code=code)
    if not view.devices:
        (note if as_json else say)(f"{view.title} has no device yet. Each that matches later gets it.")
        return
    if short := {target.device for target in view.devices if target.shortfall}:
        headline = f"{view.title} is marked as {state}, but that is not seen on {counted(len(short), 'device')}."
        raise JetfleetError(f"{headline}\n{explain(view)}", code=code)
    done = {target.device for target in view.devices if target.state == SUCCEEDED}
    if goal == SUCCEEDED and not done:
        raise JetfleetError(f"{view.title} has since been undone on every device.\n{explain(view)}", code=code)
    outcome = f"succeeded on {counted(len(done), 'device')}" if goal == SUCCEEDED else f"is {state}"
    outcome += ". It is built and checked, and does not serve until it is activated" * (goal == STAGED)
    (note if as_json else say)("\n".join(filter(None, [f"{view.title} {outcome}.", explain(view), advice])))


def by_reason(title: str, reasons: Iterable[tuple[str, str]]) -> list[str]:
    """Make one line for each reason, from pairs of a device and its reason."""
    devices = defaultdict(list)
    for device, why in (pair for pair in reasons if pair[1]):
        devices[why].append(device)
    return [f"{title} ({why}): {some(names)}" for why, names in devices.items()]


def left_out(view: ProgressView) -> list[str]:
    return by_reason("Left alone", ((t.device, t.left_out) for t in view.devices if not t.shortfall))


def _shortfalls(view: ProgressView) -> list[str]:
    return by_reason("Not changed", ((target.device, target.shortfall) for target in view.devices))


def count_states(view: ProgressView) -> str:
    return ", ".join(f"{count} {state.replace('_', ' ')}" for state, count in sorted(view.counts.items()))


def activity(target: TargetView) -> str:
    return "offline" if not target.online else f"{target.model}:{target.status}" if target.status else ""


def explain(view: ProgressView) -> str:
    """Describe the failures by cause and platform, each once with its remedy, and then what is still awaited."""
    failed: dict[tuple[str, str | None], list[tuple[str, Failure]]] = defaultdict(list)

    for target in view.devices:
        update = target.status.update if target.status and target.waiting_for else None
        if failure := target.failure or (update and update.failure):
            # Each device measures slightly different figures for the same fault.
            failed[re.sub(r"\d[\d.e+-]*", "", failure.cause), target.platform].append((target.device, failure))

    lines = []
    for (_, platform), cases in failed.items():
        devices, failure = [device for device, _ in cases], cases[0][1]
        lines += [
            f"{counted(len(devices), 'device')} on {platform} ({some(devices)}):",
            f"  {failure.cause}",
            f"  {failure.remedy}",
        ]
    pending = by_reason("Still pending", ((t.device, t.waiting_for) for t in view.devices if not t.shortfall))
    return "\n".join([*_results(view), *lines, *_shortfalls(view), *pending, *left_out(view)])


def _results(view: ProgressView) -> list[str]:
    """Give each exit status and output of an action or upgrade once, with the devices that had it."""
    devices, lines = defaultdict(list), []
    for target in view.devices:
        if (result := target.result) and (result.exit_status is not None or result.output):
            devices[result.exit_status, result.output.rstrip()].append(target.device)
    for (status, output), names in list(devices.items())[:SHOWN_DEVICES]:
        lines.append(f"{some(names)}:" + f" exit status {status}" * (status is not None))
        lines += [f"  | {line}" for line in output.splitlines()[-SHOWN_LINES:]]
    return lines + ["`jetfleet rollout show --json` has the other outputs."] * (len(devices) > SHOWN_DEVICES)


def progress(view: ProgressView) -> RenderableType:
    awaited = [target for target in view.devices if target.waiting_for]
    shown = sorted(awaited, key=lambda target: (not target.online, target.wave, target.state))[:SHOWN_DEVICES]
    bar = ProgressBar(total=len(view.devices), completed=len(view.devices) - len(awaited), width=40)
    rows = [(target.device, target.waiting_for, activity(target)) for target in shown]
    return Group(bar, "", f"{view.stage}: {count_states(view)}", table(["", "", ""], rows))
