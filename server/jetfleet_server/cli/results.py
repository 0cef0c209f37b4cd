"""`jetfleet results`."""

import time
from collections.abc import Iterator
from typing import Annotated, Literal

import typer
from pydantic import TypeAdapter

from jetfleet_protocol.https import ServerUnreachable
from jetfleet_protocol.textfiles import validated
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, Select, Since, Until, refuse_unused
from jetfleet_server.cli.output import clock, note, print_json, print_table, say
from jetfleet_server.results.descriptions import result_model, result_text
from jetfleet_server.results.export import as_csv
from jetfleet_server.schemas.results import NEXT_AFTER_HEADER, RecordFilter, RecordView

FOLLOW_INTERVAL_S = 1
PAGE = 1000
USUAL_LIMIT = 50


def results(
    device: Annotated[str | None, typer.Option(metavar="ID", help="Show only the results from this device.")] = None,
    select: Select = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME[:VERSION]", help="Show only the results of this model or version.")
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="NAME", help="Show only the results of this job.")] = None,
    kind: Annotated[
        Literal["inference", "error", "summary", "job"] | None,
        typer.Option("--type", help="Show only results of this type."),
    ] = None,
    label: Annotated[str | None, typer.Option(help="Show only results with a prediction of this class.")] = None,
    min_score: Annotated[
        float | None, typer.Option(help="Show only results with a prediction of at least this confidence score.")
    ] = None,
    since: Since = None,
    until: Until = None,
    after: Annotated[int | None, typer.Option(metavar="ID", help="Resume after the result with this id.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10_000,
            help="How many results to show. Default: the latest 50, or all of them in an export or with --after.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep printing new results as they arrive. With --json, each is one line.")
    ] = False,
    form: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option("--format", help="Export the results to standard output in this format."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List or export the inference results that devices have sent, and summaries of their requests and jobs."""
    if form:
        refuse_unused("with --format", json=as_json)
    if follow:
        refuse_unused("with --follow", until=until)
    everything = limit is None and (after is not None or (form is not None and not follow))
    name, _, version = (model or "").partition(":")
    given: dict[str, object] = {
        "device": device,
        "select": select or (),
        "model": name or None,
        "version": version or None,
        "job": job,
    }
    given |= {"type": kind, "label": label, "min_score": min_score, "since": since, "until": until}
    paging = {"limit": PAGE, "after": after or 0} if everything else {"limit": limit or USUAL_LIMIT, "after": after}
    wanted = validated(RecordFilter, given | paging, "Options")
    with Api() as api:
        found = _fetch(api, wanted, follow, everything)
        if form == "csv":
            for text in as_csv(found):
                print(text, end="", flush=True)
        elif form == "jsonl" or (follow and as_json):
            for result in found:
                print_json(result, indent=None)
        elif follow:
            for result in found:
                say("  ".join(_row(result)))
        elif as_json:
            print_json(list(found))
        else:
            print_table(
                ["time", "device", "model", "result"], list(map(_row, found)), "No such results. Try `jetfleet infer`."
            )


def _fetch(api: Api, wanted: RecordFilter, follow: bool, everything: bool) -> Iterator[RecordView]:
    answered = is_down = False
    while True:
        try:
            response = api.send("GET", "results", query=wanted.model_dump(mode="json"))
        except ServerUnreachable:
            if not (follow and answered):
                raise
            if not is_down:
                note(f"The server does not answer; still trying. To resume later, give --after {wanted.after}.")
            is_down = True
            time.sleep(FOLLOW_INTERVAL_S)
            continue
        answered, is_down = True, False
        page = TypeAdapter(list[RecordView]).validate_json(response.content)
        yield from page
        if not (follow or (everything and len(page) == wanted.limit)):
            return
        wanted = wanted.model_copy(update={"after": int(response.headers[NEXT_AFTER_HEADER]), "limit": PAGE})
        time.sleep(0 if len(page) == PAGE else FOLLOW_INTERVAL_S)


def _row(result: RecordView) -> tuple[str, ...]:
    body = result.model_extra or {}
    return clock(result.time), result.device, result_model(body), result_text(body)
