"""`jetfleet captures`, and `jetfleet model capture`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.filesize import decimal

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import Capturing
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AllowEmpty, AsJson, Select, group, refuse_unused
from jetfleet_server.cli.output import clock, note, print_json, print_table, say
from jetfleet_server.schemas.captures import MAX_PAGE, CaptureDeletion, CaptureView, CapturingRequest, CapturingView

app = group("List, export and delete the frames that devices have captured.")

Model = Annotated[str | None, typer.Option(metavar="NAME", help="Include only the captures of this model.")]
OfDevice = Annotated[str | None, typer.Option(metavar="ID", help="Include only the captures from this device.")]


def capture(
    name: Annotated[str, typer.Argument(help="The model's name.")],
    min_score: Annotated[
        float | None, typer.Option(help="The lowest confidence score that triggers a capture. Default: 0.")
    ] = None,
    max_score: Annotated[
        float | None, typer.Option(help="The highest confidence score that triggers a capture. Default: 0.6.")
    ] = None,
    per_day: Annotated[
        int | None, typer.Option(help="The most frames that each device captures in 24 hours. Default: 100.")
    ] = None,
    select: Select = None,
    allow_empty: AllowEmpty = False,
    off: Annotated[bool, typer.Option("--off", help="Stop capturing. The frames already captured are kept.")] = False,
) -> None:
    """Have devices collect hard examples for your next training run.

    A device captures a frame if a prediction's confidence score is between --min-score and --max-score,
    or if a shadow version disagrees on it. The device's agent.toml must have capture = true.
    """
    name, given = (
        checked_name(name, "model name (leave the version out)"),
        {"min_score": min_score, "max_score": max_score, "per_day": per_day},
    )
    with Api() as api:
        if off:
            refuse_unused("with --off", allow_empty=allow_empty, **given)
            api.send("DELETE", "capturing", name, query={"select": select})
            say(f"{'The selected devices' if select else 'Devices'} capture no more frames of {name}.")
            return
        capturing = validated(Capturing, {"model": name} | {k: v for k, v in given.items() if v is not None}, "Options")
        view = api.post(
            CapturingView,
            "capturing",
            body=CapturingRequest(capturing=capturing, select=tuple(select or ()), allow_empty=allow_empty),
        )
    say(_described(view))


@app.command("list")
def list_captures(model: Model = None, device: OfDevice = None, as_json: AsJson = False) -> None:
    """List the captured frames, oldest first, and the capture settings in force."""
    with Api() as api:
        found, settings = list(_captures(api, model, device)), api.get(list[CapturingView], "capturing")
    if as_json:
        print_json(found)
        return
    rows = [
        (
            each.id,
            clock(each.time),
            each.device,
            f"{each.model}:{each.version}",
            each.reason,
            decimal(each.size),
            some([f"{prediction.label} {prediction.score:.2f}" for prediction in each.predictions], 3),
        )
        for each in found
    ]
    headers = ["id", "time", "device", "model", "reason", "size", "predictions"]
    print_table(headers, rows, "No captures." + " `jetfleet model capture` starts them." * (not settings))
    for view in settings:
        note(_described(view))


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write to. It must be new or empty.")],
    model: Model = None,
    device: OfDevice = None,
    format: Annotated[
        Literal["coco", "yolo"], typer.Option(case_sensitive=False, help="The format of the annotations.")
    ] = "coco",
) -> None:
    """Export captured frames as a dataset. Its labels are the model's own predictions, so correct them first."""
    from jetfleet_server.cli.capture_export import write_dataset  # Pillow would slow the other commands' start

    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise JetfleetError(f"{folder} is not an empty folder.", "Name a new one, so that no corrected label is lost.")
    with Api() as api:
        found = list(_captures(api, model, device))
        if not (names := sorted({each.model for each in found})):
            raise JetfleetError("There are no such captures.", "`jetfleet captures list` shows what there is.")
        if len(names) > 1:
            raise JetfleetError(
                f"There are captures of {some(names)}.",
                "An export holds one model's captures. Choose the model with --model.",
            )
        labels = api.get(list[str], "models", names[0], "labels")
        write_dataset(
            folder, format, found, labels, lambda each: api.send("GET", "captures", each.id, "picture").content
        )
    say(
        f"Wrote {counted(len(found), 'picture')} to {folder}. The labels are the model's own predictions: correct them."
    )


@app.command()
def delete(
    ids: Annotated[
        list[int] | None,
        typer.Argument(
            metavar="[ID]...", min=0, max=1 << 60, help="The ids of the captures, from `jetfleet captures list`."
        ),
    ] = None,
    model: Model = None,
    device: OfDevice = None,
    every: Annotated[bool, typer.Option("--all", help="Delete every capture of every model.")] = False,
) -> None:
    """Delete captures from the server. This does not remove them from earlier backups."""
    if every == bool(ids or model or device):
        raise typer.BadParameter("Choose captures by id, --model or --device, or give --all by itself.")
    request = validated(CaptureDeletion, {"ids": ids or (), "model": model, "device": device}, "Options")
    with Api() as api:
        say(f"Deleted {counted(api.post(int, 'capture-deletions', body=request), 'capture')}.")


def _captures(api: Api, model: str | None, device: str | None) -> Iterator[CaptureView]:
    after = 0
    while page := api.get(list[CaptureView], "captures", model=model, device=device, after=after, limit=MAX_PAGE):
        yield from page
        after = page[-1].id


def _described(view: CapturingView) -> str:
    wanted, willing = view.capturing, len(view.devices) - len(view.unwilling)
    where = f" with {view.select}" * bool(view.select)
    text = (
        f"Frames of {wanted.model} with a score from {wanted.min_score:g} to {wanted.max_score:g} are captured "
        f"on {counted(willing, 'device')}{where}, at most {wanted.per_day} a day on each."
    )
    refusal = f" Not on {some(view.unwilling)}, until agent.toml there has capture = true."
    return text + refusal * bool(view.unwilling)
