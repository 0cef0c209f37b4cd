"""Routes about model versions and their files."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar

from fastapi import APIRouter, Header, Request
from fastapi.concurrency import run_in_threadpool

from jetfleet_protocol.names import Sha256
from jetfleet_server.api.context import BINARY_BODY, ApiAction, Server
from jetfleet_server.devices.storage import all_reports, offline_ids
from jetfleet_server.models import service, views
from jetfleet_server.models.comparison import compare_versions
from jetfleet_server.models.storage import find_version
from jetfleet_server.schemas.accuracy import AccuracyView, ComparisonView, ScoringProgress, ScoringRequest
from jetfleet_server.schemas.models import CheckView, PushRequest, PushView, VersionView

router = APIRouter()
T = TypeVar("T")


@router.post("/files/missing")
def missing_files(digests: list[Sha256], action: ApiAction) -> list[str]:
    """Say which of these SHA-256 digests must be uploaded before a push can name them."""
    return service.missing_files(action, digests)


@router.put("/files/{sha256}", status_code=204, openapi_extra=BINARY_BODY)
async def upload_file(
    sha256: Sha256, content_length: Annotated[int, Header(include_in_schema=False)], request: Request, action: ApiAction
) -> None:
    """Upload a file. The body is its content, and must match the digest."""
    await service.upload_file(action, sha256, content_length, request.stream())


@router.post("/models")
async def push_model(body: PushRequest, request: Request, server: Server, action: ApiAction) -> PushView:
    """Make a version from uploaded files, and say whether each platform will parse it.

    Pushes run one at a time, eight may wait, and any more get 429. One whose client disconnects is cancelled.
    """
    return await while_connected(request, partial(service.push_model, action, server.pushes, body))


@router.post("/models/{reference}/score")
async def score_model(
    reference: str, body: ScoringRequest, request: Request, server: Server, action: ApiAction
) -> AccuracyView:
    """Score a version on its model's test set, or on an uploaded one that takes its place. It waits like a push."""
    return await while_connected(request, partial(service.score_version, action, server.pushes, reference, body))


@router.get("/scoring-progress")
def scoring_progress(server: Server) -> ScoringProgress:
    """Say how far this server has come in scoring a push. The total is 0 while it scores nothing."""
    return server.pushes.progress()


@router.get("/models/{reference}/comparison")
def compare_models(reference: str, before: str, server: Server) -> ComparisonView:
    """Compare a version's scores with those of the version `before`, in all, by class and by picture."""
    with server.database.read() as session:
        return compare_versions(session, before, reference)


async def while_connected(request: Request, work: Callable[[threading.Event], T]) -> T:
    gone = threading.Event()

    async def watch_client() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        gone.set()

    watching = asyncio.create_task(watch_client())
    try:
        return await run_in_threadpool(work, gone)
    finally:
        watching.cancel()


@router.get("/models")
def list_models(server: Server, name: str | None = None) -> list[VersionView]:
    """List every version, or those of the model called `name`."""
    with server.database.read() as session:
        return views.version_views(session, name)


@router.get("/models/{reference}")
def show_model(reference: str, server: Server) -> VersionView:
    """Show a version. `reference` is NAME:VERSION, or NAME for its latest version."""
    with server.database.read() as session:
        return views.version_view(session, find_version(session, reference), all_reports(session), offline_ids(session))


@router.get("/models/{reference}/labels")
def model_labels(reference: str, server: Server) -> list[str]:
    """List a version's class names, in the order of their numbers."""
    with server.database.read() as session:
        version = find_version(session, reference)
    return server.files.labels(version.manifest()) if version.has_files else []


@router.get("/models/{reference}/check")
def check_model(reference: str, server: Server) -> CheckView:
    """Say whether each platform in the fleet will parse this version."""
    with server.database.read() as session:
        return views.check_view(find_version(session, reference), all_reports(session))
