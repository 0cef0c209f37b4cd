"""Routes about operators."""

from typing import Annotated

from fastapi import APIRouter, Query

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import ApiAction
from jetfleet_server.auth import service
from jetfleet_server.schemas.auth import AuditFilter, AuditView, OperatorRequest, OperatorView, RenewalRequest

router = APIRouter()


@router.get("/whoami")
def whoami(action: ApiAction) -> dict[str, str]:
    """Return the name and role of the token that asks."""
    return {"name": action.who, "role": action.token.role}


@router.post("/sign-in-links")
def create_link(action: ApiAction) -> dict[str, str]:
    """Make a link that signs one browser in to the dashboard, within an hour."""
    return {"url": service.create_sign_in_link(action)}


@router.get("/operators")
def list_operators(action: ApiAction) -> list[OperatorView]:
    """List operators, without their tokens. This needs the admin role."""
    return service.list_operators(action)


@router.post("/operators")
def create_operator(request: OperatorRequest, action: ApiAction) -> OperatorView:
    """Make an operator's token, which only this answer holds. This needs the admin role."""
    return service.create_operator(action, request)


@router.post("/operators/{name}/renewals")
def renew_operator(name: Name, request: RenewalRequest, action: ApiAction) -> OperatorView:
    """Make a new token with the same rights. The old one works until the overlap ends. This needs the admin role."""
    return service.renew_operator(action, name, request)


@router.delete("/operators/{name}", status_code=204)
def revoke_operator(name: Name, action: ApiAction) -> None:
    """End a token at once, and the dashboard's sign-ins that were made with it. This needs the admin role."""
    service.revoke_operator(action, name)


@router.get("/audit")
def audit_log(action: ApiAction, wanted: Annotated[AuditFilter, Query()]) -> list[AuditView]:
    """List the latest entries of the audit log, oldest first. This needs the admin role."""
    return service.audit_log(action, wanted)
