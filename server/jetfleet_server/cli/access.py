"""`jetfleet login` and `jetfleet token`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.https import fetch_ca
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.storage import write_atomically
from jetfleet_protocol.textfiles import read_text, validated
from jetfleet_server.access_schemas import GrantView
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, duration, group
from jetfleet_server.cli.output import clock, note, pairs, print_json, print_table, say
from jetfleet_server.operator_config import OperatorConfig, login_path
from jetfleet_server.rules.selection import parse_pair
from jetfleet_server.rules.wording import counted
from jetfleet_server.schemas import TokenRequest, TokenView

tokens = group("Let devices join the fleet.")


def login(
    url: Annotated[str, typer.Argument(help="The server, as https://HOST:8443.")],
    token: Annotated[
        str | None, typer.Option(envvar="JETFLEET_TOKEN", help="An operator's token. Asked for if left out.")
    ] = None,
    fingerprint: Annotated[str | None, typer.Option(help="Of the server's CA, as `server init` printed it.")] = None,
    ca: Annotated[Path | None, typer.Option(help="A copy of the server's ca.crt, in place of the fingerprint.")] = None,
) -> None:
    """Save a server's address, CA and token in the file that JETFLEET_CONFIG names."""
    if not (ca or fingerprint):
        raise JetfleetError("Nothing says which server to trust.", "Add --fingerprint or --ca.")
    path, token = login_path().absolute(), token or typer.prompt("Token", hide_input=True)
    config = validated(OperatorConfig, {"url": url, "ca": path.with_suffix(".ca.crt"), "token": token}, "Options")
    certificate = read_text(ca) if ca else fetch_ca(config.url, (fingerprint or "").replace(":", "").strip().lower())
    with tempfile.NamedTemporaryFile("w") as trial:  # a failed login must not spoil a working one
        trial.write(certificate)
        trial.flush()
        with Api(config.model_copy(update={"ca": Path(trial.name)})) as api:
            name = api.get(dict[str, str], "whoami")["name"]
    config.save(path)
    write_atomically(config.ca, certificate.encode())
    say(f"Logged in to {config.url} as {name}. Saved in {path}.")


def parse_labels(texts: list[str]) -> dict[str, str]:
    return {checked_name(key, "label's key"): value for key, value in map(parse_pair, texts)}


@tokens.command()
def create(
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="For devices that use it.")] = None,
    uses: Annotated[
        int | None, typer.Option(min=1, help="How many devices may use it. Default: one, or all that it replaces.")
    ] = None,
    expires: Annotated[float, duration("How long it lasts.", "7d")] = 7 * 86400,
    replace: Annotated[
        str | None,
        typer.Option(
            metavar="ID|SELECTOR",
            help="Its user takes this device's id, labels and models. "
            "With a selector such as site=berlin, each reflashed module takes its own place again.",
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


@tokens.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the enrolment tokens that can still be used."""
    with Api() as api:
        grants = api.get(list[GrantView], "enrolment-tokens")
    if as_json:
        print_json(grants)
        return
    rows = [(g.id, g.uses_left, clock(g.expires_at), pairs(g.labels), g.replaces) for g in grants]
    print_table(["id", "uses left", "until", "labels", "replaces"], rows, "None. `jetfleet token create` makes one.")


@tokens.command()
def revoke(token_id: Annotated[str, typer.Argument(metavar="ID", help="As `token list` shows it.")]) -> None:
    """End an enrolment token now. Devices that have used it stay."""
    with Api() as api:
        api.send("DELETE", "enrolment-tokens", token_id)
    say(f"Token {token_id} has ended.")
