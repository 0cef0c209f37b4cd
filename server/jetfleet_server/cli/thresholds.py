"""`jetfleet model set`."""

from typing import Annotated

import typer

from jetfleet_protocol.names import checked_name
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AllowEmpty, AsJson, Select, refuse_unused
from jetfleet_server.cli.output import ago, note, print_json, print_table, say
from jetfleet_server.schemas.settings import SettingView, ThresholdOutcome, ThresholdRequest, parse_thresholds


def set_thresholds(
    name: Annotated[str, typer.Argument(help="The model's name.")],
    threshold: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[LABEL=]SCORE",
            help="A confidence threshold from 0 to 1. 0.6 applies to all classes, and person=0.4 to one. Repeat the "
            "flag for more classes.",
        ),
    ] = None,
    select: Select = None,
    allow_empty: AllowEmpty = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove the thresholds that were set with exactly the same --select.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Override a model's confidence thresholds on devices. With no flags, list the overrides.

    An override needs no rebuild, and stays in force across rollouts and rollbacks.
    """
    name = checked_name(name, "model name (leave the version out)")
    with Api() as api:
        if not (threshold or clear):
            refuse_unused("without --threshold or --clear", select=select, allow_empty=allow_empty)
            settings = api.get(list[SettingView], "thresholds", name)
            print_json(settings) if as_json else _print(settings)
            return
        values = {"select": select or (), "allow_empty": allow_empty, "clear": clear}
        request = validated(ThresholdRequest, values | parse_thresholds(threshold or ()), "Options")
        done = api.post(ThresholdOutcome, "thresholds", name, body=request)
    if as_json:
        print_json(done)
        return
    later = "" if clear else " It also applies to any that match later."
    say(f"The thresholds of {name} change on {counted(len(done.changed), 'device')}.{later}")
    if done.overridden:
        note(f"warning: There it wins over what was set for {some(done.overridden)}. --clear takes it back.")
    _print(done.settings)


def _print(settings: list[SettingView]) -> None:
    rows = [(s.select or "all", s.label or "all", s.value, s.devices, s.who, ago(s.created_at)) for s in settings]
    headers = ["selection", "class", "threshold", "in force on", "by", "set"]
    print_table(headers, rows, "None is set, so each version's own thresholds apply.")
