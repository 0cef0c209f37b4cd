"""Reading the text files that people write, however their editor saved them."""

import codecs
import difflib
import unicodedata
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from jetfleet_protocol.errors import JetfleetError

MAX_TEXT_BYTES = 8 << 20


class Settings(BaseModel):
    """A table in a file that people write. A misspelt key is an error, never a silent default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key.lower(), list(cls.model_fields), n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown setting {key!r} ({hint})")
        return table


SettingsT = TypeVar("SettingsT", bound=BaseModel)


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark, or Windows-1252, with any line ending."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise JetfleetError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    if len(raw) > MAX_TEXT_BYTES:
        raise JetfleetError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB.", "Name the text file that you meant.")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a"))
    raise JetfleetError(f"{path} is not text in a known encoding.", "Save it as UTF-8.")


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
