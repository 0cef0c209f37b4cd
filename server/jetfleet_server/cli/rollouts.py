"""`jetfleet rollout` and `jetfleet rebuild`."""

from typing import Annotated

import typer

from jetfleet_protocol.textfiles import validated
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.models import Reference
from jetfleet_server.cli.options import AsJson, Select, Wait, WaitLimit, group
from jetfleet_server.cli.output import ago, clock, note, print_fields, print_json, print_table, say
from jetfleet_server.cli.versions import errors_text
from jetfleet_server.cli.waiting import activity, explain, follow, require_success, tally
from jetfleet_server.rules.wording import counted
from jetfleet_server.schemas import Campaign, RebuildRequest, RolloutRequest, RolloutView

app = group("Put model versions on devices.")

RolloutId = Annotated[int, typer.Argument(metavar="ID", min=0, max=1 << 60, help="From `jetfleet rollout list`.")]


@app.command()
def start(
    reference: Reference,
    select: Select = None,
    allow_interface_change: Annotated[
        bool,
        typer.Option("--allow-interface-change", help="Even if inputs, outputs or labels differ from what serves."),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Even where `model check` says that it will not parse.")
    ] = False,
    wait: Wait = False,
    timeout: WaitLimit = 7200,
    as_json: AsJson = False,
) -> None:
    """Assign a version to devices. Each keeps serving what it has until the new one passes its check."""
    with Api() as api:
        rollout = api.post(
            RolloutView,
            "rollouts",
            body=RolloutRequest(
                model=reference, select=tuple(select or ()), allow_interface_change=allow_interface_change, force=force
            ),
        )
        title = f"Rollout {rollout.id} of {rollout.model}:{rollout.version}"
        (note if as_json else say)(f"{title} started, to {counted(len(rollout.devices), 'device')}.")
        if wait:
            rollout = follow(rollout, lambda: api.get(RolloutView, "rollouts", rollout.id), timeout)
    _conclude(rollout, title, wait, as_json)


@app.command("list")
def list_rollouts(as_json: AsJson = False) -> None:
    """List rollouts, oldest first."""
    with Api() as api:
        rollouts = api.get(list[RolloutView], "rollouts")
    if as_json:
        print_json(rollouts)
        return
    rows = [(r.id, f"{r.model}:{r.version}", r.select or "all", r.state, tally(r), ago(r.created_at)) for r in rollouts]
    print_table(["id", "model", "selection", "state", "devices", "started"], rows, "No rollouts yet.")


@app.command()
def show(rollout_id: RolloutId, as_json: AsJson = False) -> None:
    """Show a rollout's devices, and why any failed."""
    with Api() as api:
        rollout = api.get(RolloutView, "rollouts", rollout_id)
    if as_json:
        print_json(rollout)
        return
    print_fields(
        {
            "Rollout": f"{rollout.id}, of {rollout.model}:{rollout.version}",
            "Selection": rollout.select or "all devices",
            "State": f"{rollout.state}: {tally(rollout)}",
            "Started": clock(rollout.created_at),
            "Finished": rollout.finished_at and clock(rollout.finished_at),
        }
    )
    say("")
    rows = [
        (
            t.device,
            t.state,
            errors_text(t.status if t.status and t.status.version == rollout.version else None),
            activity(t),
        )
        for t in rollout.devices
    ]
    print_table(["device", "outcome", "error", "now"], rows)
    if explanation := explain(rollout):
        say(f"\n{explanation}")


def rebuild(
    name: Annotated[str | None, typer.Argument(help="Only this model.")] = None,
    select: Select = None,
    at_once: Annotated[int, typer.Option(min=1, help="How many devices build at the same time.")] = 5,
    wait: Wait = False,
    timeout: WaitLimit = 7200,
    as_json: AsJson = False,
) -> None:
    """Build engines afresh while the old ones serve. Offline devices do it when they return."""
    request = validated(RebuildRequest, {"model": name, "select": select or (), "at_once": at_once}, "Options")
    with Api() as api:
        campaign = api.post(Campaign, "rebuilds", body=request)
        title = f"Rebuild {campaign.id}"
        (note if as_json else say)(f"{title} started, of {counted(len(campaign.devices), 'engine')}.")
        if wait:
            campaign = follow(campaign, lambda: api.get(Campaign, "rebuilds", campaign.id), timeout)
    _conclude(campaign, title, wait, as_json)


def _conclude(campaign: Campaign, title: str, waited: bool, as_json: bool) -> None:
    if as_json:
        print_json(campaign)
    if waited:
        require_success(campaign, title)
        (note if as_json else say)(
            f"{title} succeeded on {counted(len({t.device for t in campaign.devices}), 'device')}."
        )
