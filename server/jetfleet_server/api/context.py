"""What every route is given: the server's parts, and the operator who is calling."""

from typing import Annotated

from fastapi import Depends, Path, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from jetfleet_server.api import audit
from jetfleet_server.errors import Denied
from jetfleet_server.fleet.operators import operator_with, require_role
from jetfleet_server.fleet.recovery import require_not_held
from jetfleet_server.services import Services
from jetfleet_server.store.tables import OperatorToken

BINARY_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}
_bearer = HTTPBearer(auto_error=False)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Server = Annotated[Services, Depends(_services)]
RowId = Annotated[int, Path(ge=0, lt=1 << 62)]


def caller(server: Server, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> OperatorToken:
    if bearer is None:
        raise Denied("This needs an operator token.", "Send it as a bearer token, or run `jetfleet login`.")
    with server.database.read() as session:
        return operator_with(session, bearer.credentials)


Caller = Annotated[OperatorToken, Depends(caller)]


async def by_method(request: Request, server: Server, token: Caller) -> str:
    """Anyone may read. A change is logged, even one that is then refused, and needs an operator."""
    if request.method != "GET":
        await audit.begin(request, server.database, token.name)
        require_role(token, "operator")
    return token.name


Operator = Annotated[str, Depends(by_method)]


def unless_held(request: Request, server: Server, _: Operator) -> None:
    if request.method != "GET":
        with server.database.read() as session:
            require_not_held(session)


async def admin(_: Operator, token: Caller) -> None:
    require_role(token, "admin")
