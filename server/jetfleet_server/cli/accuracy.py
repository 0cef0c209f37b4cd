"""`jetfleet model score` and `jetfleet model compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from jetfleet_protocol.wording import counted
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, Reference
from jetfleet_server.cli.output import note, print_json, print_table, say
from jetfleet_server.cli.uploads import Uploads
from jetfleet_server.models.descriptions import accuracy_text
from jetfleet_server.schemas.accuracy import AccuracyView, Change, ComparisonView, ScoringRequest
from jetfleet_server.schemas.models import VersionView

SHOWN = 10

Every = Annotated[bool, typer.Option("--all", help="List every row, and not just the first 10.")]


def score(
    reference: Reference,
    test_set: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Make these labelled pictures the model's test set (YOLO, COCO or class folders)."
        ),
    ] = None,
    every: Every = False,
    as_json: AsJson = False,
) -> None:
    """Show a version's mAP, mIoU or top-1 accuracy on the model's test set, by class.

    If the version has not been scored on that set yet, the server scores it first.
    """
    with Api() as api:
        manifest, uploads = api.get(VersionView, "models", reference).manifest, Uploads()
        keypoints = manifest.task.decoding.keypoints if "pose" in manifest.task.kind else None
        request = ScoringRequest(test_set=uploads.add_test_set(test_set, keypoints) if test_set else None)
        accuracy = uploads.send(api, AccuracyView, manifest.name, request, "models", manifest.reference, "score")
    if as_json:
        print_json(accuracy)
        return
    say(f"{manifest.reference}: {accuracy_text(accuracy)}")
    order = sorted(accuracy.classes.items(), key=lambda item: list(item[1].values())[::-1])
    rows = [
        (name, *(f"{own[figure]:.1%}" if figure in own else None for figure in accuracy.figures)) for name, own in order
    ]
    _print_some(["class", *accuracy.figures], rows, every)


def compare(
    before: Annotated[str, typer.Argument(metavar="NAME:VERSION", help="The older version.")],
    after: Annotated[str, typer.Argument(metavar="NAME:VERSION", help="The newer version.")],
    every: Every = False,
    as_json: AsJson = False,
) -> None:
    """Compare two versions' accuracy on the test set, and list the classes and pictures that got worse."""
    with Api() as api:
        found = api.get(ComparisonView, "models", after, "comparison", before=before)
    if as_json:
        print_json(found)
        return
    worse_classes, columns = [c for c in found.classes if c.after < c.before], [found.before, found.after, "points"]
    say(f"On the test set of {counted(found.pictures, 'picture')}:")
    print_table(["figure", *columns], list(map(_row, found.figures)))
    say(f"\nWorse by {found.by} on {len(worse_classes)} of {len(found.classes)} classes.")
    _print_some(["class", *columns], list(map(_row, worse_classes)), every)
    say(f"\nWorse on {counted(len(found.worse_pictures), 'picture')}, and better on {found.better_pictures}.")
    _print_some(["picture", *columns], list(map(_row, found.worse_pictures)), every)


def _row(change: Change) -> tuple[str, ...]:
    return change.name, f"{change.before:.1%}", f"{change.after:.1%}", f"{100 * (change.after - change.before):+.1f}"


def _print_some(headers: list[str], rows: Sequence[Sequence[object]], every: bool) -> None:
    if rows:
        print_table(headers, rows if every else rows[:SHOWN])
    if len(rows) > SHOWN and not every:
        note(f"And {len(rows) - SHOWN} more; --all lists them.")
