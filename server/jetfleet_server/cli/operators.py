"""`jetfleet login`, `jetfleet operator` and `jetfleet audit`."""

import tempfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.https import fetch_ca
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.storage import write_atomically
from jetfleet_protocol.textfiles import read_text, validated
from jetfleet_protocol.wording import lasting
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, Since, Until, duration, group, refuse_unused
from jetfleet_server.cli.output import clock, note, print_json, print_table, say
from jetfleet_server.core.operator_config import OperatorConfig, login_path
from jetfleet_server.schemas.auth import AuditFilter, AuditView, OperatorRequest, OperatorView, RenewalRequest, Role

app = group("Manage the tokens with which people and programs access the server.")


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The name of the person or program, which the audit log will show.")],
    role: Annotated[
        Role,
        typer.Option(
            help="A viewer can only read. An operator can also push and roll out models, and manage devices. An "
            "admin can also manage operators, webhooks and agent upgrades."
        ),
    ] = "operator",
    expires: Annotated[float | None, duration("How long the token is valid.", "for ever")] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Let the token change only this model. Repeat the flag for more models."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Create and print a token for `jetfleet login`, the dashboard or Prometheus."""
    values: dict[str, object] = {
        "name": checked_name(name, "name for an operator"),
        "role": role,
        "expires_in_s": expires,
    }
    values["models"] = [checked_name(name.strip(), "model name") for given in model or () for name in given.split(",")]
    with Api() as api:
        made = api.post(OperatorView, "operators", body=validated(OperatorRequest, values, "Options"))
    if as_json:
        print_json(made)
    else:
        say(made.token or "")
        note(f"That is {name}'s token, with the role {role}. It is not shown again.")


@app.command()
def renew(
    name: Annotated[str, typer.Argument(help="The operator's name.")],
    expires: Annotated[float | None, duration("How long the new token is valid.", "as long as the last")] = None,
    overlap: Annotated[float, duration("How long the old token goes on working.", "24h")] = 86400,
    as_json: AsJson = False,
) -> None:
    """Print a new token with the same name and rights. The old token keeps working until --overlap has passed."""
    request = validated(RenewalRequest, {"expires_in_s": expires, "overlap_s": overlap}, "Options")
    with Api() as api:
        made = api.post(OperatorView, "operators", name, "renewals", body=request)
    if as_json:
        print_json(made)
    else:
        say(made.token or "")
        note(f"That is {name}'s new token. It is not shown again. The old one ends within {lasting(overlap)}.")


@app.command("list")
def list_operators(as_json: AsJson = False) -> None:
    """List operators' tokens."""
    with Api() as api:
        views = api.get(list[OperatorView], "operators")
    if as_json:
        print_json(views)
    else:
        rows = [(v.name, v.role, ", ".join(v.models) or "all", clock(v.created_at), _state(v)) for v in views]
        print_table(["name", "role", "models", "made", "state"], rows)


@app.command()
def revoke(name: Annotated[str, typer.Argument(help="The operator's name.")]) -> None:
    """Revoke an operator's token at once, and sign out the browsers that used it for the dashboard."""
    with Api() as api:
        api.send("DELETE", "operators", name)
    say(f"{name}'s token is revoked.")


def audit(
    who: Annotated[str | None, typer.Option(metavar="NAME", help="Show only what this operator did.")] = None,
    device: Annotated[str | None, typer.Option(metavar="ID", help="Show only the entries about this device.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Show only the entries about this model.")] = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="Show this many of the latest entries.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Show the audit log: who changed what, and which attempts were refused."""
    given = {"who": who, "device": device, "model": model, "since": since, "until": until, "limit": limit}
    with Api() as api:
        entries = api.get(list[AuditView], "audit", **validated(AuditFilter, given, "Options").model_dump(mode="json"))
    if as_json:
        print_json(entries)
        return
    rows = [
        (clock(e.time), e.who, e.address, _outcome(e), e.summary or f"{e.action} {e.detail[:120]}") for e in entries
    ]
    print_table(["time", "who", "from", "outcome", "action"], rows, "No such entries.")


def _outcome(entry: AuditView) -> str:
    return "unknown" if entry.status is None else "done" if entry.status < 400 else f"refused ({entry.status})"


def _state(view: OperatorView) -> str:
    if view.revoked_at:
        return f"revoked {clock(view.revoked_at)}"
    if view.expires_at:
        return (
            f"{'expired' if view.expires_at < datetime.now(timezone.utc) else 'valid until'} {clock(view.expires_at)}"
        )
    return "valid"


def login(
    url: Annotated[str, typer.Argument(help="The server's address, as https://HOST:8443.")],
    token: Annotated[
        str | None,
        typer.Option(envvar="JETFLEET_TOKEN", help="Your operator token. If you leave it out, you are asked for it."),
    ] = None,
    fingerprint: Annotated[
        str | None, typer.Option(help="The fingerprint of the server's CA certificate, which `server init` printed.")
    ] = None,
    ca: Annotated[Path | None, typer.Option(help="A copy of the server's ca.crt, in place of the fingerprint.")] = None,
) -> None:
    """Log in to a server, and save its address, CA certificate and your token for later commands.

    The login is saved in the file that JETFLEET_CONFIG names, or by default in ~/.config/jetfleet/operator.toml.
    """
    if not (ca or fingerprint):
        raise JetfleetError("Nothing says which server to trust.", "Add --fingerprint or --ca.")
    if ca:
        refuse_unused("with --ca", fingerprint=fingerprint)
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
