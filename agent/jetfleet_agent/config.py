"""The device's own settings, from agent.toml. The server cannot change them."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from jetfleet_protocol.enrolment import KEEPALIVE_S, Endpoint
from jetfleet_protocol.names import Name
from jetfleet_protocol.operations import MAX_ACTIONS
from jetfleet_protocol.program import has_control_characters
from jetfleet_protocol.textfiles import Settings, read_settings


def _words(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


Command = Annotated[tuple[str, ...], BeforeValidator(_words)]


class ModelConfig(Settings):
    build_only: bool = False
    hook: Command = ()
    hook_deadline_s: float = Field(default=60, gt=0, le=240)


class ActionConfig(Settings):
    command: Command = ()
    reboot: bool = False  # once the command has succeeded
    deadline_s: float = Field(default=600, gt=0)

    @model_validator(mode="after")
    def _does_something(self) -> "ActionConfig":
        if not (self.command or self.reboot):
            raise ValueError("an action needs a command, or reboot = true")
        if self.command and not self.command[0].startswith("/"):
            raise ValueError(f"{self.command[0]} must be a full path, starting with /, since root runs it")
        return self


class Config(Settings):
    backend: Literal["auto", "tensorrt", "cpu"] = "auto"
    python: Path | None = None
    site: Path | None = None
    plugins: tuple[Path, ...] = ()
    host_root: Path = Path("/")
    swap: Literal["beside", "unload-first"] = "beside"
    overlap_memory_mb: float | None = Field(default=None, ge=0)
    workspace_mb: int | None = Field(default=None, gt=0)
    min_free_memory_mb: int = Field(default=150, ge=0)
    max_build_temperature_c: float = 85
    build_deadline_s: float = Field(default=7200, gt=0)
    request_deadline_s: float = Field(default=240, gt=0)
    retry_delay_s: float = Field(default=30, gt=0)
    probe_interval_s: float = Field(default=900, gt=0)
    probation_s: float = Field(default=86400, ge=0)
    cache_limit_mb: float = Field(default=4096, ge=0)
    outbox_limit_mb: float | None = Field(default=None, gt=0)
    results_flush_s: float = Field(default=10, gt=0)
    capture: bool = False
    capture_mb_per_day: float = Field(default=20, ge=1)
    upgrades: bool = False
    upgrade_deadline_s: float = Field(default=300, ge=20)
    actions: dict[Name, ActionConfig] = Field(default_factory=dict, max_length=MAX_ACTIONS)
    helper_dir: Path = Path("/var/lib/jetfleet-helper")
    broker: str | None = None
    download_mbit_s: float | None = Field(default=None, ge=0.02)
    share_timings: bool = True
    keepalive_s: int = Field(default=KEEPALIVE_S, ge=5, le=1200)
    http: bool = True
    http_port: int | None = Field(default=None, ge=0, lt=65536)
    http_users: tuple[str | int, ...] = ()
    models: dict[Name, ModelConfig] = Field(default_factory=dict)
    sources: dict[Name, str] = Field(default_factory=dict)

    def for_model(self, name: str) -> ModelConfig:
        return self.models.get(name) or ModelConfig()

    @field_validator("broker")
    @classmethod
    def _endpoint(cls, broker: str) -> str:
        return str(Endpoint.from_text(broker))

    @field_validator("sources")
    @classmethod
    def _places(cls, sources: dict[str, str]) -> dict[str, str]:
        for name, address in sources.items():
            if not re.match(r"/|(https?|rtsps?)://[^\s/]+", address, re.I) or has_control_characters(address):
                raise ValueError(f"{name} must be a full path, or a URL that starts with http://, https:// or rtsp://")
            try:
                _ = urlsplit(address).port
            except ValueError:
                raise ValueError(f"{name} is no URL; in a password, write / as %2F, ? as %3F and # as %23") from None
        return sources

    @field_validator("python", "site", "plugins", "host_root", "helper_dir")
    @classmethod
    def _absolute(cls, value: Path | tuple[Path, ...]) -> Path | tuple[Path, ...]:
        for path in value if isinstance(value, tuple) else (value,):
            if not path.is_absolute():
                raise ValueError(f"{path} must be a full path, starting with /")
        return value


def keep_private(path: Path) -> None:
    """Let only the agent read agent.toml, which holds camera passwords. The installer does that for root's copy."""
    with suppress(OSError):
        if not path.is_symlink() and path.stat().st_uid == os.geteuid():
            path.chmod(0o600)


def load_config(path: Path) -> Config:
    return read_settings(path, Config) if path.exists() else Config()
