"""The audit log's entries. One is committed before its change is tried, so that no change lacks one."""

import json
from contextlib import suppress

from anyio import to_thread
from fastapi import Request
from sqlalchemy.exc import OperationalError

from jetfleet_server.store.database import Database
from jetfleet_server.store.tables import AuditEntry

MAX_CHARS = 1000
MAX_PARSED_BYTES = 1 << 20
SECRET_FIELDS = ("url", "secret", "signing_request")


async def begin(request: Request, database: Database, who: str, detail: str | None = None) -> None:
    entry = AuditEntry(
        who=who,
        address=address_of(request),
        action=f"{request.method} {request.url.path}"[:MAX_CHARS],
        detail=(await _detail(request) if detail is None else detail)[:MAX_CHARS],
    )
    await to_thread.run_sync(_store, database, entry)
    request.state.audit_entry = entry


async def finish(request: Request, database: Database, status: int) -> None:
    if entry := getattr(request.state, "audit_entry", None):
        entry.status = status
        with suppress(OperationalError):
            await to_thread.run_sync(_store, database, entry)


def address_of(request: Request) -> str:
    return request.client.host[:64] if request.client else ""


async def _detail(request: Request) -> str:
    if request.method != "PUT" and int(request.headers.get("content-length", 0)) <= MAX_PARSED_BYTES:
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(await request.body()), dict):
                told = {
                    key: value
                    for key, value in body.items()
                    if key not in SECRET_FIELDS and value not in ([], {}, None) and value is not False
                }
                return json.dumps(dict(sorted(told.items(), key=lambda item: len(str(item[1])))))
    return request.url.query


def _store(database: Database, entry: AuditEntry) -> None:
    with database.write() as session:
        session.add(entry)
