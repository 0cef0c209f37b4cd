"""The command's root."""

from typing import Annotated

import typer

from jetfleet_protocol.program import installed_version, run_command_line
from jetfleet_server.cli import (
    access,
    alerts,
    devices,
    inference,
    jobs,
    models,
    operators,
    rebuilds,
    recovery,
    results,
    rollouts,
    server,
    webhooks,
)
from jetfleet_server.cli.options import group

app = group("Roll ONNX models out to a fleet of NVIDIA Jetsons.")
app.command()(server.demo)
app.command()(access.login)
app.command()(alerts.status)
app.command()(alerts.dashboard)
app.command()(inference.infer)
app.command()(results.results)
app.command()(rebuilds.rebuild)
app.command()(devices.platforms)
app.command()(operators.audit)
app.add_typer(server.app, name="server")
app.add_typer(access.tokens, name="token")
app.add_typer(models.app, name="model")
app.add_typer(rollouts.app, name="rollout")
app.add_typer(devices.app, name="device")
app.add_typer(jobs.app, name="job")
app.add_typer(alerts.app, name="alerts")
app.add_typer(webhooks.app, name="webhook")
app.add_typer(operators.app, name="operator")
app.add_typer(recovery.app, name="recovery")


@app.callback(invoke_without_command=True)
def overview(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(installed_version())
        raise typer.Exit


def main() -> None:
    run_command_line(lambda: app(prog_name="jetfleet"))
