"""The command's root. It imports only the command that is named, so that `--help` answers at once."""

import os
import sys
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Annotated

import typer

from jetfleet_protocol.program import installed_version, run_command_line
from jetfleet_server.cli.options import group

COMMANDS = {
    "demo": ("server:demo", "Run a real server, broker and agents on this machine, and roll a classifier out to them."),
    "login": (
        "operators:login",
        "Log in to a server, and save its address, CA certificate and your token for later commands.",
    ),
    "status": (
        "alerts:status",
        "Show the fleet on one screen: its alerts, the model versions in use, and the current rollouts.",
    ),
    "dashboard": ("alerts:dashboard", "Print a link that signs one browser in to the dashboard, as you."),
    "infer": ("inference:infer", "Run one input through a model on a device."),
    "results": (
        "results:results",
        "List or export the inference results that devices have sent, and summaries of their requests and jobs.",
    ),
    "rebuild": (
        "rollouts:rebuild",
        "Rebuild devices' engines while the old ones keep serving. Offline devices rebuild when they reconnect.",
    ),
    "platforms": (
        "devices:platforms",
        "List each hardware and JetPack combination, and whether each model builds and passes its check there.",
    ),
    "audit": ("operators:audit", "Show the audit log: who changed what, and which attempts were refused."),
    "server": ("server:app", "Set up and run the control server."),
    "token": ("tokens:app", "Manage the enrolment tokens with which devices join the fleet."),
    "model": ("models:app", "Push, inspect, score and remove model versions."),
    "rollout": ("rollouts:app", "Deploy model versions to devices, and follow or undo those rollouts."),
    "device": ("devices:app", "Inspect, label, pin and revoke devices, and run actions such as a reboot."),
    "agent": ("operations:app", "Upgrade the devices' agents."),
    "job": ("jobs:app", "Have devices run a model on a camera, stream or folder, with no application."),
    "captures": ("captures:app", "List, export and delete the frames that devices have captured."),
    "alerts": ("alerts:app", "List alerts, set their thresholds, or silence them."),
    "webhook": ("webhooks:app", "Send alerts to Slack, or to a program of your own."),
    "operator": ("operators:app", "Manage the tokens with which people and programs access the server."),
    "recovery": ("recovery:app", "Bring the server and the devices back into agreement after restoring a backup."),
}


def overview(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(installed_version())
        raise typer.Exit


def command_line(loaded: Container[str] = COMMANDS) -> typer.Typer:
    """Build the command line. Commands that are not `loaded` are only listed, and not imported."""
    app = group("Roll ONNX models out to a fleet of NVIDIA Jetsons.")
    app.callback(invoke_without_command=True)(overview)
    for name, (place, summary) in COMMANDS.items():
        command = resolve_name(f"jetfleet_server.cli.{place}") if name in loaded else group(summary)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    completing = "_JETFLEET_COMPLETE" in os.environ  # the words are then not in the arguments

    def run() -> None:
        with _for_scripts() if "--json" in sys.argv else nullcontext():
            command_line(COMMANDS if completing else sys.argv[1:])(prog_name="jetfleet")

    run_command_line(run)


def _for_scripts() -> AbstractContextManager[None]:
    from jetfleet_server.cli.output import one_json_document

    return one_json_document()
