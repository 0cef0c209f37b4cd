"""`jetfleet token`."""

from typing import Annotated

import typer

from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, duration, group
from jetfleet_server.cli.output import clock, note, pairs, print_json, print_table, say
from jetfleet_server.devices.rules.selectors import parse_labels
from jetfleet_server.schemas.devices import GrantView, TokenRequest, TokenView

app = group("Manage the enrolment tokens with which devices join the fleet.")


@app.command()
def create(
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Give this label to each device that enrols with the token."),
    ] = None,
    uses: Annotated[
        int | None,
        typer.Option(min=1, help="How many devices may use the token. Default: 1, or as many as --replace matches."),
    ] = None,
    expires: Annotated[float, duration("How long the token is valid.", "7d")] = 7 * 86400,
    replace: Annotated[
        str | None,
        typer.Option(
            metavar="ID|SELECTOR",
            help="The board that uses the token takes over this device's id, labels and models. "
            "With a selector such as site=berlin, each reflashed board gets its own id back.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print an enrolment token for `jetfleet-agent enroll`."""
    values = {"labels": parse_labels(label or []), "uses": uses, "expires_in_s": expires, "replaces": replace}
    with Api() as api:
        made = api.post(TokenView, "enrolment-tokens", body=validated(TokenRequest, values, "Options"))
    if as_json:
        print_json(made)
    else:
        say(made.token)
        note(
            f"Good for {counted(made.uses, 'device')} until {clock(made.expires_at)}.\n"
            "On each, run `sudo systemd/install --token TOKEN`, or without systemd `jetfleet-agent enroll TOKEN`."
        )


@app.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the enrolment tokens that can still be used."""
    with Api() as api:
        grants = api.get(list[GrantView], "enrolment-tokens")
    if as_json:
        print_json(grants)
        return
    rows = [(g.id, g.uses_left, clock(g.expires_at), pairs(g.labels), g.replaces) for g in grants]
    print_table(["id", "uses left", "until", "labels", "replaces"], rows, "None. `jetfleet token create` makes one.")


@app.command()
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="The token's id, from `jetfleet token list`.")],
) -> None:
    """Revoke an enrolment token. Devices that have already used it stay enrolled."""
    with Api() as api:
        api.send("DELETE", "enrolment-tokens", token_id)
    say(f"Token {token_id} has ended.")
