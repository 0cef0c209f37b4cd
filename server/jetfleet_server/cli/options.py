"""Options that several commands share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import HELP_FLAGS
from jetfleet_server.core.home import Home, default_home

UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d{1,9}(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?|w(?:eeks?)?)\s*"


def seconds(text: str | float) -> float:
    if not isinstance(text, str):  # a default
        return text
    text = text.strip().lower()
    if text == "0":
        return 0
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise typer.BadParameter(f"{text!r} is not a length of time. Write it as 90s, 10m, 1h30m or 7d.")
    return sum(float(number) * UNITS[unit[0]] for number, unit in re.findall(_PART, text))


def share(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)\s*(%?)", text.strip())
    if not found or (not found[2] and float(found[1]) >= 1):
        raise typer.BadParameter(f"{text!r} is not a share. Write it as 2% or 0.02.")
    return float(found[1]) / (100 if found[2] else 1)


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
    typer.Option(metavar="SELECTOR", help="As in site=berlin, 'site in (a,b)', id!=x or 'jetpack>=6'. All must hold."),
]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress, and exit 0 only on success.")]
WaitLimit = Annotated[float | None, duration("Stop waiting after this long. The work itself goes on.", "24h")]
AnswerLimit = Annotated[float, duration("How long the device has to answer.", "60s")]
Reference = Annotated[str, typer.Argument(metavar="NAME[:VERSION]", help="Without a version, the latest.")]
Device = Annotated[str, typer.Argument(metavar="DEVICE", help="A device's id.")]


def _owned(folder: Path) -> Path:
    owners = (path.stat().st_uid for path in (Home(folder).keys, folder) if path.exists())
    if os.geteuid() == 0 and (owner := next(owners, 0)):
        raise JetfleetError(
            f"{folder} is another user's, who could not read what root writes there.",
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
    help="Where the server keeps everything.",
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
