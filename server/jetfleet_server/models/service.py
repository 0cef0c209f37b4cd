"""Operator actions that add model versions."""

import threading
from collections.abc import AsyncIterator, Iterable, Sequence

from fastapi.concurrency import contextmanager_in_threadpool

from jetfleet_server.auth.actions import Action
from jetfleet_server.devices.storage import all_reports, offline_ids
from jetfleet_server.models.push import Push, PushQueue
from jetfleet_server.models.scores import accuracy_view, not_scored
from jetfleet_server.models.views import check_view, version_view
from jetfleet_server.schemas.accuracy import AccuracyView, ScoringRequest
from jetfleet_server.schemas.models import PushRequest, PushView


def admit_upload(action: Action, models: Iterable[str | None] = ()) -> None:
    """Refuse at once whoever may not use the files that a browser sends, before they are stored."""
    action.to("Upload files", filter(None, models)).require("operator")


def missing_files(action: Action, digests: Sequence[str]) -> list[str]:
    with action.to("Ask which files are missing", ()).audited():
        files = action.server.files
        return [sha256 for sha256 in digests if not (files.has(sha256) or files.has_upload(sha256))]


async def upload_file(action: Action, sha256: str, size: int, blocks: AsyncIterator[bytes]) -> None:
    async with contextmanager_in_threadpool(action.to(f"Upload the file {sha256[:12]}", ()).audited()):
        await action.server.files.receive(sha256, size, blocks)


def push_model(action: Action, queue: PushQueue, request: PushRequest, client_gone: threading.Event) -> PushView:
    """Intake can take minutes, so the push opens its transaction only to add the version."""
    server = action.server
    summary = f"Push a version of {request.name}" + f": {request.note}" * bool(request.note)
    with action.to(summary, filter(None, [request.name, request.base])).audited():
        version, created, sources = Push(server.config, server.database, server.files, client_gone).accept(
            queue, request
        )
    with server.database.read() as session:
        view = version_view(session, version, reports := all_reports(session), offline_ids(session))
    return PushView(**dict(view), created=created, sources=sources, check=check_view(version, reports))


def score_version(
    action: Action, queue: PushQueue, reference: str, request: ScoringRequest, client_gone: threading.Event
) -> AccuracyView:
    server = action.server
    with action.to(f"Score {reference}", [reference]).audited():
        push = Push(server.config, server.database, server.files, client_gone)
        version = push.score(queue, reference, request.test_set)
    with server.database.read() as session:
        if view := accuracy_view(session, version):
            return view
    raise not_scored(version)  # another set has come in between
