"""Routes about operators."""

from typing import Annotated

from fastapi import APIRouter, Query

from jetfleet_protocol.names import Name
from jetfleet_server.access_schemas import AuditView, OperatorRequest, OperatorView
from jetfleet_server.api.context import Caller, Server
from jetfleet_server.fleet import operators

for_anyone, for_admins = APIRouter(), APIRouter()


@for_anyone.get("/whoami")
def whoami(token: Caller) -> dict[str, str]:
    """The name and role of the token that asks."""
    return {"name": token.name, "role": token.role}


@for_anyone.post("/sign-in-links")
def create_link(server: Server, token: Caller) -> dict[str, str]:
    """It signs one browser in to the dashboard, within an hour."""
    with server.database.write() as session:
        return {"url": f"{server.config.dashboard}/sign-in/{operators.open_visit(session, token, is_link=True)}"}


@for_admins.get("/operators")
def list_operators(server: Server) -> list[OperatorView]:
    """Without their tokens. For admins."""
    with server.database.read() as session:
        return operators.list_operators(session)


@for_admins.post("/operators")
def create_operator(request: OperatorRequest, server: Server) -> OperatorView:
    """Only this answer holds the token. For admins."""
    with server.database.write() as session:
        return operators.create_operator(session, request)


@for_admins.delete("/operators/{name}", status_code=204)
def revoke_operator(name: Name, server: Server) -> None:
    """End its token at once, and the dashboard's sign-ins that were made with it. For admins."""
    with server.database.write() as session:
        operators.revoke_operator(session, name)


@for_admins.get("/audit")
def audit_log(
    server: Server, who: Name | None = None, limit: Annotated[int, Query(ge=1, le=100_000)] = 100
) -> list[AuditView]:
    """The latest entries, oldest first. For admins."""
    with server.database.read() as session:
        return operators.audit_log(session, who, limit)
