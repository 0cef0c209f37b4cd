"""Merge a version's settings. Flags override its TOML file, which overrides a DeepStream file."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.program import has_control_characters
from jetfleet_protocol.textfiles import read_toml, validated
from jetfleet_server.modelfiles.deepstream import read_deepstream
from jetfleet_server.modelfiles.version_settings import VersionSettings

PATHS = ("model", "samples", "expected", "labels", "calibration_cache", "deepstream_config", "test_set")


class Description(VersionSettings):
    """The keys of the TOML file, which are the flags' names."""

    name: str | None = None
    model: Path | None = None
    samples: Path | None = None
    expected: Path | None = None
    test_set: Path | None = None
    labels: Path | tuple[str, ...] | None = None
    encoding: str | None = None  # of the labels' file
    base: str | None = Field(default=None, alias="from")
    calibration_cache: Path | None = None
    deepstream_config: Path | None = None

    @property
    def settings(self) -> VersionSettings:
        """Only those that were given count as set, so that the others can come from elsewhere."""
        return VersionSettings(
            **{key: getattr(self, key) for key in VersionSettings.model_fields.keys() & self.model_fields_set}
        )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError("name one such as cp1252, shift_jis, gbk or utf-16") from None
        return name


def describe_version(flags: dict[str, Any], config: Path | None) -> tuple[str, Path | None, Description, list[str]]:
    """Return the name, the model's path, the other settings, and the DeepStream keys that were ignored."""
    values = _from_toml(config) if config else {}
    values |= {key: value for key, value in flags.items() if value is not None}
    ignored: list[str] = []
    source = "Options"
    if nvinfer := values.get("deepstream_config"):
        imported, ignored = read_deepstream(nvinfer, values)
        if str(values.get("precision", "int8")).strip().lower() != "int8":
            imported.pop("calibration_cache", None)
        values, source = imported | values, f"Options and {nvinfer}"
    description = validated(Description, values, source)
    if description.model is None and description.base is None:
        raise JetfleetError("No model is named.", 'Give its file, or write model = "FILE" in the settings.')
    name = description.name or (description.base or "").partition(":")[0].strip()
    if not name:
        raise JetfleetError("The model has no name.", 'Add --name, or write name = "NAME" in the settings.')
    return checked_name(name, "model name"), description.model, description, ignored


def _from_toml(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    validated(Description, values, path)
    for key in PATHS:
        if isinstance(text := values.get(key), str):
            if has_control_characters(text) or not text:
                raise JetfleetError(
                    f"{path}: {key} is {text!r}, which is no path.",
                    "Write it with forward slashes, or in 'single quotes'.",
                )
            values[key] = path.parent / Path(text.replace("\\", "/")).expanduser()
    return values
