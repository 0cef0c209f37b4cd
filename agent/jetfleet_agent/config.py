"""The device's own settings, from agent.toml. The server cannot change them."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from jetfleet_protocol.textfiles import Settings, read_settings


class Config(Settings):
    backend: Literal["auto", "tensorrt", "cpu"] = "auto"
    python: Path | None = None
    site: Path | None = None
    plugins: tuple[Path, ...] = ()
    host_root: Path = Path("/")
    swap: Literal["beside", "unload-first"] = "beside"
    workspace_mb: int | None = Field(default=None, gt=0)
    min_free_memory_mb: int = Field(default=150, ge=0)
    max_build_temperature_c: float = 85
    build_deadline_s: float = Field(default=7200, gt=0)
    request_deadline_s: float = Field(default=240, gt=0)
    retry_delay_s: float = Field(default=30, gt=0)
    probe_interval_s: float = Field(default=900, gt=0)
    probation_s: float = Field(default=86400, ge=0)
    cache_limit_mb: float = Field(default=4096, ge=0)
    outbox_limit_mb: float = Field(default=32, gt=0)

    @field_validator("python", "site", "plugins", "host_root")
    @classmethod
    def _absolute(cls, value: Path | tuple[Path, ...]) -> Path | tuple[Path, ...]:
        for path in value if isinstance(value, tuple) else (value,):
            if not path.is_absolute():
                raise ValueError(f"{path} must be a full path, starting with /")
        return value


def load_config(path: Path) -> Config:
    return read_settings(path, Config) if path.exists() else Config()
