"""`jetfleet status`, `jetfleet dashboard` and `jetfleet alerts`."""

from typing import Annotated

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted, lasting, some
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, Select, duration
from jetfleet_server.cli.output import ago, clock, note, print_json, print_table, say
from jetfleet_server.cli.waiting import count_states
from jetfleet_server.schemas.health import AlertView, FleetStatus, RuleRequest, RuleView, SilenceRequest, SilenceView

app = typer.Typer(help="List alerts, set their thresholds, or silence them.")

Kind = Annotated[str, typer.Argument(help="The kind of alert, such as hot. `jetfleet alerts rules` lists the kinds.")]
NAMED_DEVICES = 3


def status(as_json: AsJson = False) -> None:
    """Show the fleet on one screen: its alerts, the model versions in use, and the current rollouts."""
    with Api() as api:
        fleet = api.get(FleetStatus, "status")
    if as_json:
        print_json(fleet)
        return
    trouble = f"{fleet.troubled} in need of attention" if fleet.troubled else "none in need of attention"
    silenced = f"; {counted(fleet.silenced, 'alert')} silenced" if fleet.silenced else ""
    say(f"{counted(fleet.devices, 'device')}: {fleet.online} online, {trouble}{silenced}.")
    if fleet.held:
        say("The server was restored, and is held. Run `jetfleet recovery show`.")
    alerts = [
        (
            g.severity,
            g.title,
            g.count,
            g.where or some(g.devices, NAMED_DEVICES, g.count),
            ago(g.since),
            g.example[:100],
        )
        for g in fleet.alerts
    ]
    serving = [
        (
            name,
            ", ".join(
                _serving(version, count, fleet.serving_offline.get(name, {})) for version, count in versions.items()
            ),
        )
        for name, versions in fleet.serving.items()
    ]
    rollouts = [(r.id, r.versions, r.stage, count_states(r)) for r in fleet.rollouts]
    for headers, rows in (
        (["", "alert", "devices", "which", "since", "for example"], alerts),
        (["model", "serving"], serving),
        (["rollout", "model", "state", "devices"], rollouts),
    ):
        if rows:
            say("")
            print_table(headers, rows)
    if not fleet.devices:
        note("`jetfleet token create` lets one join.")


def dashboard() -> None:
    """Print a link that signs one browser in to the dashboard, as you."""
    with Api() as api:
        say(api.post(dict[str, str], "sign-in-links")["url"])


@app.callback(invoke_without_command=True)
def list_alerts(
    context: typer.Context,
    select: Select = None,
    cleared: Annotated[bool, typer.Option("--all", help="Also list the last 200 alerts that have cleared.")] = False,
    as_json: AsJson = False,
) -> None:
    if context.invoked_subcommand:
        if select or cleared or as_json:
            raise typer.BadParameter(f"Put options after `{context.invoked_subcommand}`.")
        return
    with Api() as api:
        alerts = api.get(list[AlertView], "alerts", select=select, cleared=cleared)
    if as_json:
        print_json(alerts)
        return
    rows = [(_state(alert), alert.kind, alert.device, ago(alert.fired_at), alert.message) for alert in alerts]
    print_table(["state", "kind", "device", "since", "what"], rows, "No alerts.")


@app.command()
def rules(as_json: AsJson = False) -> None:
    """List every kind of alert with its default, and the rules that override it."""
    with Api() as api:
        views = api.get(list[RuleView], "alert-rules")
    if as_json:
        print_json(views)
    else:
        print_table(["kind", "for", "threshold", "after"], [_rule_row(rule) for rule in views])


@app.command("set")
def set_rule(
    kind: Kind,
    threshold: Annotated[
        float | None, typer.Option(help="The value at which the alert fires, in the unit that `alerts rules` shows.")
    ] = None,
    after: Annotated[
        float | None, duration("How long the condition must last before the alert fires.", "unchanged")
    ] = None,
    off: Annotated[bool, typer.Option("--off", help="Turn this alert off.")] = False,
    select: Select = None,
) -> None:
    """Change an alert's threshold or delay, or turn it off.

    The rule applies to all devices, or to those that match --select now or later.
    """
    if threshold is None and after is None and not off and not select:
        raise JetfleetError("Nothing would change.", "Give --threshold, --after or --off.")
    values = {"threshold": threshold, "after_s": after, "off": off, "select": select or ()}
    with Api() as api:
        rule = api.post(RuleView, "alert-rules", kind, body=validated(RuleRequest, values, "Options"))
    print_table(["kind", "for", "threshold", "after"], [_rule_row(rule)])


@app.command()
def reset(kind: Kind, select: Select = None) -> None:
    """Remove the rule that `alerts set` made with this kind and selector."""
    with Api() as api:
        api.send("DELETE", "alert-rules", kind, query={"select": select})
    say("The rule is removed.")


@app.command()
def silence(
    kind: Annotated[str | None, typer.Argument(help="Silence only this kind of alert. Default: every kind.")] = None,
    length: Annotated[float, duration("How long the silence lasts.", "2h", flag="--for")] = 7200,
    select: Select = None,
    reason: Annotated[str, typer.Option(help="The reason for the silence, which `alerts silences` shows.")] = "",
    as_json: AsJson = False,
) -> None:
    """Keep alerts out of webhook notifications and `jetfleet status` for a while."""
    values = {"kind": kind, "for_s": length, "select": select or (), "reason": reason}
    with Api() as api:
        made = api.post(SilenceView, "silences", body=validated(SilenceRequest, values, "Options"))
    if as_json:
        print_json(made)
    else:
        whom = made.select or "every device"
        say(f"Silence {made.id}: {made.kind or 'every alert'} on {whom}, until {clock(made.until)}.")


@app.command()
def silences(as_json: AsJson = False) -> None:
    """List the silences that are in force."""
    with Api() as api:
        views = api.get(list[SilenceView], "silences")
    if as_json:
        print_json(views)
        return
    rows = [(s.id, s.kind or "every alert", s.select or "every device", clock(s.until), s.who, s.reason) for s in views]
    print_table(["id", "kind", "for", "until", "by", "reason"], rows, "Nothing is silenced.")


@app.command()
def unsilence(number: Annotated[int, typer.Argument(metavar="ID", min=0, help="The silence's number.")]) -> None:
    """End a silence now."""
    with Api() as api:
        api.send("DELETE", "silences", number)
    say(f"Silence {number} is over.")


def _serving(version: int, count: int, offline: dict[int, int]) -> str:
    return f"version {version} on {count}" + (f" ({offline[version]} offline)" if version in offline else "")


def _state(alert: AlertView) -> str:
    return f"cleared {ago(alert.cleared_at)}" if alert.cleared_at else "silenced" if alert.silenced else alert.severity


def _rule_row(rule: RuleView) -> tuple[object, ...]:
    whom = "(default)" if rule.select is None else rule.select or "every device"
    threshold = None if rule.threshold is None else f"{rule.threshold:g} {rule.unit}"
    return rule.kind, whom, "off" if rule.off else threshold, None if rule.after_s is None else lasting(rule.after_s)
