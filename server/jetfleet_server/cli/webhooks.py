"""`jetfleet webhook`."""

import sys
from typing import Annotated, Literal

import typer

from jetfleet_protocol.names import checked_name
from jetfleet_protocol.textfiles import validated
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AllowEmpty, AsJson, Select, group
from jetfleet_server.cli.output import ago, note, print_json, print_table, say
from jetfleet_server.schemas.health import WebhookRequest, WebhookView

app = group("Send alerts to Slack, or to a program of your own.")

Webhook = Annotated[str, typer.Argument(help="The webhook's name.")]


@app.command()
def add(
    name: Webhook,
    url: Annotated[
        str, typer.Argument(help="The URL to post notifications to. Give - to read it from standard input.")
    ],
    select: Select = None,
    allow_empty: AllowEmpty = False,
    severity: Annotated[
        Literal["warning", "error"], typer.Option(help="Send only alerts of at least this severity.")
    ] = "warning",
    as_json: AsJson = False,
) -> None:
    """Add a webhook, and print the secret that its notifications are signed with."""
    values = {"name": checked_name(name, "webhook's name"), "url": sys.stdin.read(4096) if url == "-" else url}
    limits = {"select": select or (), "allow_empty": allow_empty, "severity": severity}
    with Api() as api:
        made = api.post(WebhookView, "webhooks", body=validated(WebhookRequest, values | limits, "Options"))
    if as_json:
        print_json(made)
    else:
        say(made.secret or "")
        note(f"That secret is not shown again; Slack does not need it.\nNext: jetfleet webhook test {name}")


@app.command("list")
def list_webhooks(as_json: AsJson = False) -> None:
    """List the webhooks, and how many notifications are waiting to be delivered to each."""
    with Api() as api:
        views = api.get(list[WebhookView], "webhooks")
    if as_json:
        print_json(views)
        return
    rows = [
        (h.name, h.host, h.select or "all", h.severity, ago(h.delivered_at), h.waiting, h.last_error) for h in views
    ]
    headers = ["name", "host", "selection", "from", "last delivery", "waiting", "error"]
    print_table(headers, rows, "None. `jetfleet webhook add` makes one.")


@app.command()
def test(name: Webhook) -> None:
    """Send a test notification now."""
    with Api() as api:
        api.send("POST", "webhooks", name, "tests")
    say(f"{name} took the test.")


@app.command()
def remove(name: Webhook) -> None:
    """Remove a webhook, and discard its undelivered notifications."""
    with Api() as api:
        api.send("DELETE", "webhooks", name)
    say(f"{name} is removed.")
