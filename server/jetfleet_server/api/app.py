"""The application: its routes, its limit on bodies, and one shape for every refusal."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from jetfleet_protocol.encoding import MAX_ATTACHMENT_BYTES
from jetfleet_protocol.enrolment import ENROL_PATH
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import installed_version
from jetfleet_server.api import devices, enrolment, models, results, rollouts
from jetfleet_server.api.context import operator
from jetfleet_server.services import Services

MAX_ENROLMENT_BYTES = 16 << 10


def create_app(services: Services) -> FastAPI:
    # No /docs page: it would load scripts from the internet.
    app = FastAPI(title="jetfleet", version=installed_version(), docs_url=None, redoc_url=None)
    app.state.services = services
    for_operators = APIRouter(prefix="/api/v1", dependencies=[Depends(operator)])
    for router in (enrolment.tokens, devices.router, models.router, results.router, rollouts.router):
        for_operators.include_router(router)
    app.include_router(for_operators)
    app.include_router(enrolment.public)

    @app.exception_handler(JetfleetError)
    def refuse(_: Request, error: JetfleetError) -> Response:
        return _refusal(getattr(error, "status", 422), error.cause, error.remedy)

    @app.exception_handler(RequestValidationError)
    def refuse_invalid(_: Request, error: RequestValidationError) -> Response:
        problems = (f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}" for problem in error.errors()[:3])
        return _refusal(422, f"The request is invalid: {'; '.join(problems)}.", "Correct it and try again.")

    @app.exception_handler(HTTPException)
    def refuse_route(request: Request, error: HTTPException) -> Response:
        return _refusal(error.status_code, f"{error.detail}: {request.url.path}.", "/openapi.json lists the routes.")

    @app.middleware("http")
    async def limit_bodies(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        """Bodies are parsed before the caller is known, so they are bounded first. Uploads stream, after it."""
        if "transfer-encoding" in request.headers:
            return _refusal(411, "The request does not state its length.", "Send a Content-Length header.")
        limit = MAX_ENROLMENT_BYTES if request.url.path == ENROL_PATH else MAX_ATTACHMENT_BYTES
        if request.method != "PUT" and int(request.headers.get("content-length", 0)) > limit:
            return _refusal(413, f"The request is over {limit >> 10} KiB.", "Send less.")
        return await proceed(request)

    return app


def _refusal(status: int, cause: str, remedy: str) -> Response:
    return JSONResponse({"cause": cause, "remedy": remedy}, status)
