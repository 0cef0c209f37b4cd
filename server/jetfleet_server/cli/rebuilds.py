"""`jetfleet rebuild`."""

from typing import Annotated

import typer

from jetfleet_protocol.textfiles import validated
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, Select, Wait, WaitLimit
from jetfleet_server.cli.output import note, say
from jetfleet_server.cli.waiting import conclude, follow, progress
from jetfleet_server.rules.outcomes import RUNNING, SUCCEEDED
from jetfleet_server.rules.wording import counted
from jetfleet_server.schemas import Campaign, RebuildRequest


def rebuild(
    name: Annotated[str | None, typer.Argument(help="Only this model.")] = None,
    select: Select = None,
    at_once: Annotated[int, typer.Option(min=1, help="How many devices build at the same time.")] = 5,
    wait: Wait = False,
    timeout: WaitLimit = 86400,
    as_json: AsJson = False,
) -> None:
    """Build engines afresh while the old ones serve. Offline devices do it when they return."""
    request = validated(RebuildRequest, {"model": name, "select": select or (), "at_once": at_once}, "Options")
    with Api() as api:
        campaign = api.post(Campaign, "rebuilds", body=request)
        (note if as_json else say)(f"{campaign.title} started, of {counted(len(campaign.devices), 'engine')}.")
        if wait:
            campaign = follow(
                campaign, lambda: api.get(Campaign, "rebuilds", campaign.id), {RUNNING}, timeout, progress
            )
    conclude(campaign, SUCCEEDED if wait else None, as_json)
