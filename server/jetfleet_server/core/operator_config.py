"""The operator's TOML file: which server, which CA and which token."""

import os
from pathlib import Path

import tomli_w
from pydantic import Field, field_validator

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import write_atomically
from jetfleet_protocol.textfiles import Settings, read_settings
from jetfleet_server.core.home import Home, default_home


class OperatorConfig(Settings):
    model_config = Settings.model_config | {"str_strip_whitespace": True}

    url: str
    ca: Path
    token: str = Field(pattern=r"^[!-~]+$")

    @field_validator("url")
    @classmethod
    def _secure(cls, url: str) -> str:
        return https_url(url)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, tomli_w.dumps(self.model_dump(mode="json")).encode(), 0o600)


def https_url(url: str) -> str:
    scheme, _, rest = url.strip().rpartition("://")
    if scheme.lower() not in ("", "https") or not rest:
        raise ValueError("the server's address must start with https://")
    return f"https://{rest.rstrip('/')}"


def login_path() -> Path:
    if chosen := os.environ.get("JETFLEET_CONFIG"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "jetfleet", "operator.toml")


def load_operator_config() -> OperatorConfig:
    """Read the operator's file. On the server's own machine, the one that `server init` wrote works without a login."""
    path, beside_server = login_path(), Home(default_home()).operator
    if not path.exists() and not os.environ.get("JETFLEET_CONFIG") and os.path.exists(beside_server):
        path = beside_server
    if not path.exists():
        raise JetfleetError(
            f"There is no operator's file at {path}.",
            "Run `jetfleet login`, or set JETFLEET_CONFIG to an operator.toml.",
        )
    config = read_settings(path, OperatorConfig)
    return config.model_copy(update={"ca": path.parent / config.ca.expanduser()})
