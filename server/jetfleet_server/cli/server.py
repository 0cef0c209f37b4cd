"""`jetfleet server` and `jetfleet demo`."""

import shlex
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from jetfleet_protocol.program import start_logging, stop_on_signals
from jetfleet_protocol.textfiles import validated
from jetfleet_server.cli import keys
from jetfleet_server.cli.options import ReadServerFolder, ServerFolder, group, needing_server_extra
from jetfleet_server.cli.output import say
from jetfleet_server.core.config import Config, load_config
from jetfleet_server.core.home import Home

app = group("Set up and run the control server.")

app.add_typer(keys.app, name="keys")


@app.command()
def init(
    folder: ServerFolder,
    host: Annotated[
        list[str] | None, typer.Option(help="A name or address by which devices reach this machine. May be repeated.")
    ] = None,
    bind: Annotated[str, typer.Option(help="The address to listen on.")] = "0.0.0.0",
    https_port: Annotated[int, typer.Option(help="The HTTPS port, which operators and devices connect to.")] = 8443,
    mqtt_port: Annotated[int, typer.Option(help="The port of the MQTT broker, which devices connect to.")] = 8883,
) -> None:
    """Set up a new server, with its keys, its database and the first admin token."""
    with needing_server_extra():
        from jetfleet_server.app.initialise import initialise
        from jetfleet_server.store.authority import Authority

    hosts = host or [socket.getfqdn() if bind in ("0.0.0.0", "::") else bind]
    config = validated(
        Config, {"hosts": hosts, "bind": bind, "https_port": https_port, "mqtt_port": mqtt_port}, "Options"
    )
    home = Home(folder)
    initialise(home, config)
    say(f"Made a server in {home.root}. Devices must reach {hosts[0]} on ports {https_port} and {mqtt_port}.")
    say(f"Start it:          jetfleet server run --dir {shlex.quote(str(home.root))}")
    say(f"Use it from here:  export JETFLEET_CONFIG={shlex.quote(str(home.operator))}")
    say(f"From elsewhere:    jetfleet login {config.url} --fingerprint {Authority(home).fingerprint}")
    say("                   (it asks for the token, which is in that operator.toml)")


@app.command()
def run(folder: ServerFolder) -> None:
    """Run the server and its MQTT broker until SIGINT or SIGTERM."""
    stop = stop_on_signals()
    with needing_server_extra():
        from jetfleet_server.app.daemon import run_server

    start_logging()
    run_server(Home(folder), stop)


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="The tar file to make.")], folder: ReadServerFolder) -> None:
    """Write the database, models, settings and keys into one file. The server may be running."""
    with needing_server_extra():
        from jetfleet_server.admin.backup import back_up

    with _cleaning_up_on_signals():
        size = back_up(Home(folder), file)
    say(f"Wrote {file}, {decimal(size)}. It holds the fleet's keys: keep it secret.")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(help="The tar file that `server backup` made.")], folder: ServerFolder
) -> None:
    """Restore a server from a backup, into an empty folder.

    The restored server changes nothing on any device until you run `jetfleet recovery adopt` or `override`.
    """
    with needing_server_extra():
        from jetfleet_server.admin.backup import restore as restore_from
        from jetfleet_server.app.initialise import renew_admin

    with _cleaning_up_on_signals():
        restore_from(file, home := Home(folder))
    renew_admin(home, load_config(home))
    say(f"Restored into {home.root}; admin's new token is in {home.operator}.")
    say("Start the server, let the devices connect, and run `jetfleet recovery show`.")
    say("All other operator and enrolment tokens are void. Make new ones with `jetfleet operator create`.")


@app.command()
def move(folder: ServerFolder) -> None:
    """Copy the database to the PostgreSQL server, and the models to the S3 bucket, that server.toml names.

    Stop the server first.
    """
    with needing_server_extra():
        from jetfleet_server.admin.move import move as move_from

    for done in move_from(Home(folder)):
        say(done)


@app.command()
def admin(folder: ServerFolder) -> None:
    """Replace the token called admin, for example if it is lost or leaked. The server may be running."""
    with needing_server_extra():
        from jetfleet_server.app.initialise import renew_admin

    home = Home(folder)
    renew_admin(home, load_config(home))
    say(f"The new token is in {home.operator}. The old one no longer works.")


def demo(
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Keep the demo's files in this folder. Default: a temporary folder.")
    ] = None,
    devices: Annotated[int, typer.Option(min=1, max=50, help="How many agents to start.")] = 3,
    exit_after_tour: Annotated[
        bool, typer.Option("--exit", help="Exit when the demo has finished, instead of leaving the fleet running.")
    ] = False,
) -> None:
    """Run a real server, broker and agents on this machine, and roll a classifier out to them."""
    with needing_server_extra():
        from jetfleet_server.demo.tour import run_demo

    run_demo(folder, devices, exit_after_tour)


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """End on SIGTERM or SIGHUP as on Ctrl-C, so that temporary files are removed."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
