"""Routes about model versions and their files."""

from typing import Annotated

from fastapi import APIRouter, Header, Request

from jetfleet_protocol.names import Sha256
from jetfleet_server.api.context import BINARY_BODY, Operator, Server
from jetfleet_server.fleet import overrides, pruning, registry
from jetfleet_server.fleet.devices import all_reports
from jetfleet_server.schemas import (
    CheckView,
    PruneRequest,
    PruneView,
    PushRequest,
    PushView,
    UndeployRequest,
    UndeployView,
    VersionView,
)

router = APIRouter()


@router.post("/files/missing")
def missing_files(digests: list[Sha256], server: Server) -> list[str]:
    """Which of these SHA-256 digests must be uploaded before a push can name them."""
    return [sha256 for sha256 in digests if not (server.files.has(sha256) or server.files.has_upload(sha256))]


@router.put("/files/{sha256}", status_code=204, openapi_extra=BINARY_BODY)
async def upload_file(
    sha256: Sha256, content_length: Annotated[int, Header(include_in_schema=False)], request: Request, server: Server
) -> None:
    """The body is the file, and must match the digest."""
    await server.files.receive(sha256, content_length, request.stream())


@router.post("/models")
def push_model(request: PushRequest, server: Server) -> PushView:
    """Make a version from uploaded files, and say whether each platform will parse it."""
    version, created = server.pushes.accept(request)
    with server.database.read() as session:
        reports = all_reports(session)
    view = registry.version_view(version, reports)
    return PushView(**dict(view), created=created, check=registry.check_view(version, reports))


@router.get("/models")
def list_models(server: Server, name: str | None = None) -> list[VersionView]:
    """Every version, or those of the model called `name`."""
    with server.database.read() as session:
        reports = all_reports(session)
        versions = registry.list_versions(session, name and registry.find_version(session, name).name)
        return [registry.version_view(version, reports) for version in versions]


@router.get("/models/{reference}")
def show_model(reference: str, server: Server) -> VersionView:
    """`reference` is NAME:VERSION, or NAME for its latest version."""
    with server.database.read() as session:
        return registry.version_view(registry.find_version(session, reference), all_reports(session))


@router.get("/models/{reference}/check")
def check_model(reference: str, server: Server) -> CheckView:
    """Whether each platform in the fleet will parse this version."""
    with server.database.read() as session:
        return registry.check_view(registry.find_version(session, reference), all_reports(session))


@router.post("/models/{name}/undeploy")
def undeploy_model(name: str, request: UndeployRequest, server: Server, who: Operator) -> UndeployView:
    """Stop serving it, also on devices that enrol later. Its versions stay, and a rollout brings it back."""
    with server.database.write() as session:
        view = overrides.undeploy(session, name, request.select, who, request.dry_run)
    server.controller.wake()
    return view


@router.post("/prunings")
def prune_versions(request: PruneRequest, server: Server) -> PruneView:
    """Delete versions that no device has, waits for, or would roll back to."""
    with server.database.keeping_files():
        with server.database.write() as session:
            view, orphans = pruning.prune(session, request)
        server.files.drop(orphans)
    return view
