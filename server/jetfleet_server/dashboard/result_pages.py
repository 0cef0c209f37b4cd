"""Results and captures."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timezone, tzinfo
from functools import partial
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.window import zone_named
from jetfleet_server.api.captures import capture_picture
from jetfleet_server.api.context import RowId, Server, action_of
from jetfleet_server.core.times import moment
from jetfleet_server.dashboard.forms import Fields, Form, once
from jetfleet_server.dashboard.rendering import HEADERS, page
from jetfleet_server.dashboard.sign_in import SignedIn
from jetfleet_server.models.storage import model_names
from jetfleet_server.results import service
from jetfleet_server.results.captures import list_captures
from jetfleet_server.results.export import as_csv
from jetfleet_server.results.views import list_results
from jetfleet_server.schemas.captures import CaptureDeletion, CaptureFilter
from jetfleet_server.schemas.results import RecordFilter, RecordView
from jetfleet_server.store.tables.base import now

router = APIRouter()

PAGE_RESULTS = 50
PAGE_CAPTURES = 24
EXPORTED_AT_ONCE = 1000
LAST_ID = (1 << 62) - 1


@router.get("/results")
def results_page(request: Request, server: Server) -> Response:
    given = Fields(request.query_params)
    found = list_results(server.database, _filter(given, limit=PAGE_RESULTS + 1, **given.given("before")))[0][::-1]
    older = found[PAGE_RESULTS - 1].id if len(found) > PAGE_RESULTS else None
    query = {name: value for name, value in given.values.items() if name != "before"}
    with server.database.read() as session:
        models = model_names(session)
    return page(request, "results", results=found[:PAGE_RESULTS], older=older, given=given, query=query, models=models)


@router.get("/results.{form}")
def export_results(request: Request, server: Server, form: Literal["csv", "jsonl"]) -> Response:
    wanted = _filter(Fields(request.query_params), limit=EXPORTED_AT_ONCE, after=0)
    first = list_results(server.database, wanted)  # here, so that a wrong filter is refused before the file begins

    def pages() -> Iterator[list[RecordView]]:
        found, cursor = first
        yield found
        while len(found) == EXPORTED_AT_ONCE:
            found, cursor = list_results(server.database, wanted.model_copy(update={"after": cursor}))
            yield found

    def blocks() -> Iterator[str]:
        for number, found in enumerate(pages()):
            if form == "csv":
                yield "".join(list(as_csv(found))[bool(number) :])
            else:
                yield "".join(f"{to_json(result, inf_nan_mode='null').decode()}\n" for result in found)

    headers = HEADERS | {"content-disposition": f'attachment; filename="results.{form}"'}
    return StreamingResponse(blocks(), headers=headers, media_type="text/csv" if form == "csv" else "application/jsonl")


@router.get("/captures")
def captures_page(
    request: Request, server: Server, before: Annotated[int, Query(ge=1, le=LAST_ID)] = LAST_ID
) -> Response:
    given = Fields(request.query_params)
    query = given.given("model", "device")
    wanted = validated(CaptureFilter, query | {"limit": PAGE_CAPTURES + 1}, "The filter")
    with server.database.read() as session:
        found, models = list_captures(session, wanted, before), model_names(session)
    older = found[PAGE_CAPTURES - 1].id if len(found) > PAGE_CAPTURES else None
    return page(
        request, "captures", captures=found[:PAGE_CAPTURES], older=older, given=given, query=query, models=models
    )


@router.get("/captures/{number}.jpg")
def picture(request: Request, server: Server, visitor: SignedIn, number: RowId) -> Response:
    return capture_picture(number, action_of(request, server, visitor.token, ""))


@router.post("/captures/{number}/delete", status_code=303)
@once
def delete_form(form: Form, number: RowId) -> Response:
    service.delete_captures(form.action, CaptureDeletion(ids=(number,)))
    return form.done("The capture is deleted.")


def _filter(given: Fields, **more: object) -> RecordFilter:
    zone: tzinfo = timezone.utc
    with suppress(ValueError):
        zone = ZoneInfo(zone_named(given["zone"]))
    read = partial(moment, now=now(), zone=zone)
    period = given.read(read, since="since") | given.read(partial(read, end_of_day=True), until="until")
    values = given.given("device", "type", "label", "min_score") | given.selection | period
    values |= {
        name: part for name, part in zip(("model", "version"), given["model"].split(":", 1), strict=False) if part
    }
    return validated(RecordFilter, values | more, "The filter")
