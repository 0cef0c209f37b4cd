"""Options that several commands share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import HELP_FLAGS
from jetfleet_server.core.home import Home, default_home
from jetfleet_server.core.shares import share_in
from jetfleet_server.core.times import length_s, moment


def seconds(text: str | float) -> float:
    try:
        return length_s(text) if isinstance(text, str) else text  # a default is a number already
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _moment(text: str, end_of_day: bool = False) -> datetime:
    try:
        return moment(text, datetime.now(timezone.utc), end_of_day=end_of_day)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def share(text: str) -> float:
    try:
        return share_in(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def duration(help: str, default: str, panel: str | None = None, flag: str | None = None) -> Any:
    flags = [flag] if flag else []
    return typer.Option(*flags, parser=seconds, metavar="TIME", help=help, show_default=default, rich_help_panel=panel)


def refuse_unused(why: str, **flags: object) -> None:
    """Refuse the flags that were given, since they would have no effect."""
    if given := [
        f"--{name.replace('_', '-')}" for name, value in flags.items() if value is not None and value is not False
    ]:
        raise typer.BadParameter(f"{', '.join(given)} would have no effect {why}.")


def patience_s(wait: bool, timeout_s: float | None) -> float | None:
    """Return how long to wait, or None for not at all."""
    if not wait:
        refuse_unused("without --wait", timeout=timeout_s)
        return None
    return 86400 if timeout_s is None else timeout_s


def group(help: str) -> typer.Typer:
    return typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, help=help, context_settings=HELP_FLAGS)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Select = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SELECTOR",
        help="Choose devices, as in site=berlin, 'site in (a,b)', id!=x or 'jetpack>=6'. If you give several "
        "terms, a device must match them all.",
    ),
]
AllowEmpty = Annotated[
    bool,
    typer.Option("--allow-empty", help="Accept a selector that no device matches yet, for devices that join later."),
]
Note = Annotated[
    str,
    typer.Option(
        "--note",
        metavar="TEXT",
        help="A note to show in listings, such as a commit hash or a reason.",
        show_default=False,
    ),
]
Since = Annotated[
    datetime | None,
    typer.Option(
        parser=_moment,
        metavar="WHEN",
        help="Start at this time, such as 2h (two hours ago), tuesday or '2026-12-22 14:30'.",
    ),
]
Until = Annotated[
    datetime | None,
    typer.Option(
        parser=lambda text: _moment(text, True),
        metavar="WHEN",
        help="End at this time, written as for --since. A date includes that whole day.",
    ),
]
Wait = Annotated[bool, typer.Option("--wait", help="Wait and show progress. The exit status is 0 only on success.")]
WaitLimit = Annotated[float | None, duration("Stop waiting after this long. The work continues on the server.", "24h")]
AnswerLimit = Annotated[float, duration("How long the device has to answer.", "60s")]
Reference = Annotated[
    str,
    typer.Argument(
        metavar="NAME[:VERSION]",
        help="The model and version, such as detector:2. Without a version, the latest is used.",
    ),
]
Device = Annotated[str, typer.Argument(metavar="DEVICE", help="A device's id.")]


def _owned(folder: Path) -> Path:
    owners = (path.stat().st_uid for path in (Home(folder).keys, folder) if path.exists())
    if os.geteuid() == 0 and (owner := next(owners, 0)):
        raise JetfleetError(
            f"{folder} belongs to another user, who could not read the files that root would write there.",
            f"Run this as that user: sudo -u '#{owner}' jetfleet server ...",
        )
    return folder


_server_folder = partial(
    typer.Option,
    "--dir",
    "--state-dir",
    default_factory=default_home,
    readable=False,
    metavar="DIR",
    show_default="$JETFLEET_SERVER_DIR, /var/lib/jetfleet-server or ~/.local/state/jetfleet-server",
    help="The folder with the server's settings, keys, database and models.",
)
ServerFolder = Annotated[Path, _server_folder(callback=_owned)]
ReadServerFolder = Annotated[Path, _server_folder()]


@contextmanager
def needing_server_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise JetfleetError(
            f"The server needs {error.name}, which the agent's install leaves out.",
            'In the checkout, run: pip install ".[server]"',
        ) from None
