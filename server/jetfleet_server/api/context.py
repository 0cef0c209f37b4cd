"""What every route is given: the server's parts, and the operator who is calling."""

from typing import Annotated

from fastapi import Depends, Path, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from jetfleet_server.errors import Denied
from jetfleet_server.fleet.access import operator_name
from jetfleet_server.services import Services

_bearer = HTTPBearer(auto_error=False)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Server = Annotated[Services, Depends(_services)]
RowId = Annotated[int, Path(ge=0, lt=1 << 62)]


def operator(server: Server, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> str:
    if bearer is None:
        raise Denied("This needs an operator token.", "Send it as a bearer token, or run `jetfleet login`.")
    with server.database.read() as session:
        return operator_name(session, bearer.credentials)


Operator = Annotated[str, Depends(operator)]
