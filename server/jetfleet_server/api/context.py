"""What every route is given: the server's parts, and the operator's action."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from jetfleet_server.auth.actions import Action, Resources
from jetfleet_server.auth.attempt_limits import AttemptLimiter
from jetfleet_server.auth.storage import operator_with
from jetfleet_server.core.errors import Denied
from jetfleet_server.devices.disconnects import Disconnects
from jetfleet_server.devices.requests import DeviceRequests
from jetfleet_server.devices.revocation_list import RevocationSender
from jetfleet_server.health.monitor import AlertMonitor
from jetfleet_server.models.push import PushQueue
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.store.tables.auth import OperatorToken

BINARY_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}
MAX_PARSED_BYTES = 1 << 20
SECRET_FIELDS = ("url", "secret", "signing_request")
_bearer = HTTPBearer(auto_error=False)


@dataclass(frozen=True)
class Services(Resources):
    """All parts of the running server that routes use."""

    gateway: Gateway
    disconnects: Disconnects
    revocations: RevocationSender
    requests: DeviceRequests
    monitor: AlertMonitor
    attempt_limiter: AttemptLimiter
    pushes: PushQueue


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


async def _action(request: Request, server: Server, token: Annotated[OperatorToken, Depends(caller)]) -> Action:
    return action_of(request, server, token, await _detail(request))


ApiAction = Annotated[Action, Depends(_action)]


def action_of(request: Request, server: Services, token: OperatorToken, detail: str) -> Action:
    """Describe a request as an action. The request keeps it, so that a refusal of its body can be logged too."""
    what, status = f"{request.method} {request.url.path}", request.scope["route"].status_code or 200
    request.state.action = action = Action(server, token, what, detail, address_of(request), status)
    return action


def address_of(request: Request) -> str:
    return request.client.host[:64] if request.client else ""


async def _detail(request: Request) -> str:
    """Summarise the body for the audit log: no secrets, no empty values, and the shortest values first."""
    if request.method != "PUT" and int(request.headers.get("content-length", 0)) <= MAX_PARSED_BYTES:
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(await request.body()), dict):
                given = {
                    key: value
                    for key, value in body.items()
                    if key not in SECRET_FIELDS and value not in ([], {}, None) and value is not False
                }
                return json.dumps(dict(sorted(given.items(), key=lambda item: len(str(item[1])))))
    return request.url.query
