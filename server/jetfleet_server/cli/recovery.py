"""`jetfleet recovery`."""

from collections import defaultdict
from typing import Annotated

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, Select, group
from jetfleet_server.cli.output import print_json, print_table, say
from jetfleet_server.schemas.admin import RecoveryRequest, RecoveryView

app = group("Bring the server and the devices back into agreement after restoring a backup.")


@app.command()
def show(as_json: AsJson = False) -> None:
    """List the devices that have newer instructions than the restored server, and what differs."""
    with Api() as api:
        _print(api.get(RecoveryView, "recovery"), as_json)


@app.command()
def adopt(select: Select = None, as_json: AsJson = False) -> None:
    """Let the devices keep their current models and jobs, and have the server continue from there."""
    with Api() as api:
        _print(api.post(RecoveryView, "recovery", "adopt", body=RecoveryRequest(select=tuple(select or ()))), as_json)


@app.command()
def override(
    select: Select = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Confirm that models may be downgraded or removed. This flag is required.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Give the devices what the backup assigns to them. This can downgrade or remove models."""
    if not yes:
        raise JetfleetError("This can downgrade or remove models.", "Read `jetfleet recovery show`, then add --yes.")
    with Api() as api:
        _print(
            api.post(RecoveryView, "recovery", "override", body=RecoveryRequest(select=tuple(select or ()))), as_json
        )


def _print(view: RecoveryView, as_json: bool) -> None:
    if as_json:
        print_json(view)
        return
    if view.settled:
        say(f"Settled {counted(len(view.settled), 'device')}: {some(view.settled)}.")
    state = "The server is held, and changes nothing." if view.held else "The server is at work."
    unheard = f", {len(view.unheard)} not online ({some(view.unheard)})" if view.unheard else ""
    say(f"{state} Of the devices, {len(view.ahead)} ahead of it, {view.in_step} in step{unheard}.")
    alike = defaultdict(list)
    for device in view.ahead:
        alike["\n".join(device.differences) or "the same models"].append(device.device)
    if alike:
        print_table(["devices", "which", "difference"], [(len(ids), some(ids), text) for text, ids in alike.items()])
    if view.held or view.ahead:
        say("Next: `jetfleet recovery adopt` keeps what devices have; `override` gives them what the backup says.")
