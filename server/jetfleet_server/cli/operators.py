"""`jetfleet operator` and `jetfleet audit`."""

from datetime import datetime, timezone
from typing import Annotated

import typer

from jetfleet_protocol.names import checked_name
from jetfleet_protocol.textfiles import validated
from jetfleet_server.access_schemas import AuditView, OperatorRequest, OperatorView, Role
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, duration, group
from jetfleet_server.cli.output import clock, note, print_json, print_table, say

app = group("Give people and programs tokens of their own.")


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="As the audit log will show it.")],
    role: Annotated[Role, typer.Option(help="A viewer reads, an operator changes, an admin also grants.")] = "operator",
    expires: Annotated[float | None, duration("How long it lasts.", "for ever")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a token for `jetfleet login`, the dashboard or Prometheus."""
    values = {"name": checked_name(name, "name for an operator"), "role": role, "expires_in_s": expires}
    with Api() as api:
        made = api.post(OperatorView, "operators", body=validated(OperatorRequest, values, "Options"))
    if as_json:
        print_json(made)
    else:
        say(made.token or "")
        note(f"That is {name}'s token, with the role {role}. It is not shown again.")


@app.command("list")
def list_operators(as_json: AsJson = False) -> None:
    """List operators' tokens."""
    with Api() as api:
        views = api.get(list[OperatorView], "operators")
    if as_json:
        print_json(views)
    else:
        print_table(
            ["name", "role", "made", "state"], [(v.name, v.role, clock(v.created_at), _state(v)) for v in views]
        )


@app.command()
def revoke(name: str) -> None:
    """End a token at once, and the dashboard's sign-ins that were made with it."""
    with Api() as api:
        api.send("DELETE", "operators", name)
    say(f"{name}'s token is revoked.")


def audit(
    who: Annotated[str | None, typer.Option(metavar="NAME", help="Only this operator's.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The latest.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List who changed what, and who tried to."""
    with Api() as api:
        entries = api.get(list[AuditView], "audit", who=who, limit=limit)
    if as_json:
        print_json(entries)
        return
    rows = [
        (clock(e.time), e.who, e.address, _outcome(e), e.action.replace("/api/v1", ""), e.detail[:120]) for e in entries
    ]
    print_table(["time", "who", "from", "outcome", "request", "detail"], rows, "Nothing has been changed.")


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
