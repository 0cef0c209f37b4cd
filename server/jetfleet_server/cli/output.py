"""Tables for people and JSON for scripts. Text from devices and users is never taken for markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, timezone

from pydantic_core import to_json, to_jsonable_python
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import printable
from jetfleet_protocol.wording import since

UNBOUNDED_WIDTH = 10_000
COLOURS = {
    "green": r"\b(online|serving|succeeded|verified)\b",
    "yellow": r"\b(offline|smoke_only|blocked|retrying|rebuilding|paused|warning)\b",
    "red": r"\b(failed|error|rolled_back)\b",
}


def console(stderr: bool = False) -> Console:
    """Make a console, which does not fold lines when it writes into a pipe."""
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, width=None if terminal else UNBOUNDED_WIDTH
    )


def say(text: str) -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Print for people on standard error, so that standard output stays what a script asked for."""
    print(printable(text), file=sys.stderr, flush=True)


_answers: ContextVar[list[object] | None] = ContextVar("answers", default=None)


def print_json(value: object, indent: int | None = 2) -> None:
    if indent and (answers := _answers.get()) is not None:
        answers.append(value)
    else:
        print(to_json(value, indent=indent, inf_nan_mode="null").decode(), flush=True)


@contextmanager
def one_json_document() -> Iterator[None]:
    """Hold a command's answer back until it ends, so that a failure can be added to it under `error`."""
    answers: list[object] = []
    token, error = _answers.set(answers), None
    try:
        yield
    except JetfleetError as refusal:
        error = {"code": refusal.code, "cause": refusal.cause, "remedy": refusal.remedy}
        raise
    except OSError as fault:
        error = {"code": "refused", "cause": str(fault), "remedy": "Check the path and its permissions."}
        raise
    except SystemExit as end:
        if end.code == 2:
            error = {"code": "usage", "cause": "The command line is wrong.", "remedy": "Standard error says how."}
        raise
    finally:
        _answers.reset(token)
        if error:
            answer = to_jsonable_python(answers[-1], inf_nan_mode="null") if answers else None
            print_json((answer if isinstance(answer, dict) else {}) | {"error": error}, 2 if answers else None)
        elif answers:
            print_json(answers[-1])


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, show_header=any(headers), header_style="bold")
    for header in headers:
        grid.add_column(header.upper(), overflow="fold")
    for row in rows:
        grid.add_row(*map(_cell, row))
    return grid


def print_table(headers: Sequence[str], rows: Sequence[Sequence[object]], if_empty: str = "") -> None:
    if not rows:
        note(if_empty)
        return
    print_picture(table(headers, rows))


def print_picture(picture: RenderableType) -> None:
    terminal = console()
    with terminal.capture() as captured:
        terminal.print(picture)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def fields(values: dict[str, object]) -> Table:
    return table(["", ""], [(name, value) for name, value in values.items() if value not in (None, "")])


def print_fields(values: dict[str, object]) -> None:
    print_picture(fields(values))


def _cell(value: object) -> Text:
    text = Text(printable("-" if value is None or value == "" else str(value)))
    for colour, words in COLOURS.items():
        text.highlight_regex(words, colour)
    return text


def ago(moment: datetime | None) -> str:
    return since(moment, datetime.now(timezone.utc))


def clock(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def pairs(values: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(values.items()))
