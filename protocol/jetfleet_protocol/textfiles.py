"""Read the text files that people write."""

import difflib
import unicodedata
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from jetfleet_protocol.errors import JetfleetError

MAX_TEXT_CHARS = 8_000_000


class Settings(BaseModel):
    """A table in a file that people write. A misspelt key is an error, never a silent default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in table if isinstance(table, dict) else ():
            if key not in known:
                close = difflib.get_close_matches(key.lower(), known, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
                raise ValueError(f"unknown setting {key!r} ({hint})")
        return table


SettingsT = TypeVar("SettingsT", bound=BaseModel)


def read_text(
    path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8.", limit: int = MAX_TEXT_CHARS
) -> str:
    """Read UTF-8, with or without a byte order mark, and with any line ending."""
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise JetfleetError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:  # which is what UTF-16 looks like
        raise JetfleetError(f"{path} is not text in the encoding {encoding or 'UTF-8'}.", remedy)
    if len(text) > limit:
        raise JetfleetError(f"{path} has over {limit:,} characters.", "Name the text file that you meant.")
    return unicodedata.normalize("NFC", text.rstrip("\x1a"))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_text(path))
    except tomli.TOMLDecodeError as error:
        raise JetfleetError(
            f"{path} is not valid TOML: {error}.", 'Write each setting as key = value, with text in "straight quotes".'
        ) from None


def validated(schema: type[SettingsT], values: dict[str, Any], source: object) -> SettingsT:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise JetfleetError(f"{source}: {describe(error)}.", "Correct it and try again.") from None


def read_settings(path: Path, schema: type[SettingsT]) -> SettingsT:
    return validated(schema, read_toml(path), path)


def describe(error: ValidationError) -> str:
    """The first few problems on one line, without the offending values, which may be secret."""
    problems = [
        (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors()[:3]
    ]
    return "; ".join(f"{place}: {text}" if place else text for place, text in problems)
