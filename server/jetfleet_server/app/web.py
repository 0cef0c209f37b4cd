"""The web application: the API and the dashboard, the limit on bodies, and one shape for every refusal."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from jetfleet_protocol.encoding import MAX_ATTACHMENT_BYTES
from jetfleet_protocol.enrolment import ENROL_PATH
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import installed_version
from jetfleet_server.api import (
    admin,
    auth,
    brokers,
    captures,
    devices,
    from_devices,
    health,
    models,
    operations,
    results,
    rollouts,
)
from jetfleet_server.api.context import Services, caller
from jetfleet_server.auth.actions import STORAGE_ERRORS, Action, status_of
from jetfleet_server.dashboard import site as dashboard
from jetfleet_server.dashboard.uploads import limit_for

ROLES = "Unless a route says otherwise, any operator's token may GET, and other methods need the operator role."
MAX_ENROLMENT_BYTES = 16 << 10


class Refusal(BaseModel):
    cause: str
    remedy: str


REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Refusal, "description": "401 token, 403 role, 404 unknown, 409 conflict, 422 invalid"},
    507: {"model": Refusal, "description": "The server's storage fails"},
}


def create_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="jetfleet",
        description=ROLES,
        version=installed_version(),
        docs_url=None,  # these pages would load scripts from the internet
        redoc_url=None,
        responses=REFUSALS,
        generate_unique_id_function=lambda route: route.name,  # a generated client's method names
    )
    app.state.services = services
    for routes in (auth, devices, models, rollouts, operations, results, captures, health, admin, brokers):
        app.include_router(routes.router, prefix="/api/v1", dependencies=[Depends(caller)])
    app.include_router(health.prometheus, dependencies=[Depends(caller)])
    app.include_router(from_devices.router)
    if services.config.brokers:
        app.include_router(brokers.rabbitmq, prefix="/api/v1")
    dashboard.add_to(app)

    @app.exception_handler(JetfleetError)
    def refuse(request: Request, error: JetfleetError) -> Response:
        error = _logged(request, error)
        return _refusal(request, status_of(error), error.cause, error.remedy)

    @app.exception_handler(OSError)
    @app.exception_handler(OperationalError)
    def refuse_for_storage(request: Request, error: Exception) -> Response:
        cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or type(error).__name__
        remedy = "See that it has space, and is up."
        return _refusal(request, status_of(error), f"The server's storage fails: {cause}.", remedy)

    @app.exception_handler(RequestValidationError)
    def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        problems = (f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}" for problem in error.errors()[:3])
        return refuse(
            request, JetfleetError(f"The request is invalid: {'; '.join(problems)}.", "Correct it and try again.")
        )

    @app.exception_handler(HTTPException)
    def refuse_route(request: Request, error: HTTPException) -> Response:
        return _refusal(
            request, error.status_code, f"{error.detail}: {request.url.path}.", "/openapi.json lists the routes."
        )

    @app.middleware("http")
    async def limit_bodies(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        """Bound a body, since it is parsed before the caller is known. An upload is only streamed after that."""
        if "transfer-encoding" in request.headers:
            return _refusal(request, 411, "The request does not state its length.", "Send a Content-Length header.")
        path = request.url.path
        api_limit = MAX_ENROLMENT_BYTES if path == ENROL_PATH else MAX_ATTACHMENT_BYTES
        limit = api_limit if path.startswith("/api/") else limit_for(path)
        if request.method != "PUT" and int(request.headers.get("content-length", 0)) > limit:
            return _refusal(request, 413, f"The request is over {limit >> 10} KiB.", "Send less.")
        return await proceed(request)

    return app


def _logged(request: Request, error: JetfleetError) -> JetfleetError:
    """Log a change that was too malformed to reach its service function. A viewer is told about the role instead."""
    action: Action | None = getattr(request.state, "action", None)
    if action is None or action.logged or request.method == "GET":
        return error
    try:
        with action.to("Send a malformed request", ()).audited(while_held=True):
            raise error
    except JetfleetError as refusal:
        return refusal
    except STORAGE_ERRORS:
        return error


def _refusal(request: Request, status: int, cause: str, remedy: str) -> Response:
    if not request.url.path.startswith(("/api/", "/metrics")):
        return dashboard.refusal(request, status, cause, remedy)
    return JSONResponse(Refusal(cause=cause, remedy=remedy).model_dump(), status)
