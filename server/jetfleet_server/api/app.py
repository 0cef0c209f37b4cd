"""The application: its routes, its limit on bodies, and one shape for every refusal."""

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
    audit,
    brokers,
    devices,
    enrolment,
    from_devices,
    health,
    models,
    operators,
    recovery,
    results,
    rollouts,
)
from jetfleet_server.api.context import admin, by_method, caller, unless_held
from jetfleet_server.dashboard import site as dashboard
from jetfleet_server.services import Services

MAX_FORM_BYTES = 16 << 10
ROLES = "Unless a route says otherwise, any operator's token may GET, and other methods need the operator role."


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
    for guard, routers in (
        (caller, (operators.for_anyone, brokers.router)),
        (by_method, (devices.in_emergencies, health.router, recovery.router)),
        (unless_held, (enrolment.tokens, devices.router, models.router, results.router, rollouts.router)),
        (admin, (operators.for_admins, health.for_admins, recovery.for_admins)),
    ):
        for router in routers:
            app.include_router(router, prefix="/api/v1", dependencies=[Depends(guard)])
    app.include_router(health.prometheus, dependencies=[Depends(caller)])
    app.include_router(enrolment.public)
    app.include_router(from_devices.router)
    if services.config.brokers:
        app.include_router(brokers.rabbitmq, prefix="/api/v1")
    dashboard.add_to(app)

    @app.exception_handler(JetfleetError)
    def refuse(request: Request, error: JetfleetError) -> Response:
        return _refusal(request, getattr(error, "status", 422), error.cause, error.remedy)

    @app.exception_handler(OSError)
    @app.exception_handler(OperationalError)
    def refuse_for_storage(request: Request, error: Exception) -> Response:
        cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or type(error).__name__
        return _refusal(request, 507, f"The server's storage fails: {cause}.", "See that it has space, and is up.")

    @app.exception_handler(RequestValidationError)
    def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        problems = (f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}" for problem in error.errors()[:3])
        return _refusal(request, 422, f"The request is invalid: {'; '.join(problems)}.", "Correct it and try again.")

    @app.exception_handler(HTTPException)
    def refuse_route(request: Request, error: HTTPException) -> Response:
        return _refusal(
            request, error.status_code, f"{error.detail}: {request.url.path}.", "/openapi.json lists the routes."
        )

    @app.middleware("http")
    async def limit_bodies(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        """Bodies are parsed before the caller is known, so they are bounded first. Uploads stream, after it."""
        if "transfer-encoding" in request.headers:
            return _refusal(request, 411, "The request does not state its length.", "Send a Content-Length header.")
        path = request.url.path
        limit = MAX_ATTACHMENT_BYTES if path.startswith("/api/") and path != ENROL_PATH else MAX_FORM_BYTES
        if request.method != "PUT" and int(request.headers.get("content-length", 0)) > limit:
            return _refusal(request, 413, f"The request is over {limit >> 10} KiB.", "Send less.")
        response = await proceed(request)
        await audit.finish(request, services.database, response.status_code)
        return response

    return app


def _refusal(request: Request, status: int, cause: str, remedy: str) -> Response:
    if not request.url.path.startswith(("/api/", "/metrics")):
        return dashboard.refusal(request, status, cause, remedy)
    return JSONResponse(Refusal(cause=cause, remedy=remedy).model_dump(), status)
