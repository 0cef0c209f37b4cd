"""The server's settings, from server.toml."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from jetfleet_protocol.enrolment import Endpoint
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.messages import DEFAULT_TELEMETRY_INTERVAL_S
from jetfleet_protocol.names import Name
from jetfleet_protocol.textfiles import Settings, read_settings
from jetfleet_protocol.topics import shard_of
from jetfleet_server.core.home import Home

Port = Annotated[int, Field(gt=0, lt=65536)]


class Config(Settings):
    hosts: tuple[str, ...] = Field(min_length=1)  # how devices reach the server; tokens carry the first
    bind: str = "0.0.0.0"
    https_port: Port = 8443
    mqtt_port: Port = 8883
    http_port: Port | None = None  # on loopback only, for a proxy or a tunnel
    dashboard_url: str | None = Field(default=None, pattern=r"^https?://[^\s/?#]+/?$")
    also_at: tuple[str, ...] = ()  # where else devices look for the broker, as before a move
    public_url: str | None = Field(default=None, pattern=r"^https://[^\s/?#@]+/?$")  # the replicas' load balancer
    database: str | None = None
    s3_url: str | None = Field(default=None, pattern=r"^s3://[^\s/]+")
    s3_endpoint: str | None = Field(default=None, pattern=r"^https?://[^\s/]+/?$")
    brokers: tuple[str, ...] = ()  # an outside broker's nodes, in place of Mosquitto
    mosquitto: Path | None = None
    telemetry_interval_s: float = Field(default=DEFAULT_TELEMETRY_INTERVAL_S, ge=0.1)
    keep_days: float = Field(default=30, gt=0, le=36500)
    captures_limit_mb: float = Field(default=2048, gt=0)
    notice_wait_s: float = Field(default=60, ge=0)
    device_upload_kb_s: float = Field(default=64, ge=1)
    download_mbit_s: float | None = Field(default=None, ge=0.1)
    device_download_mbit_s: float | None = Field(default=None, ge=0.02)
    readers: tuple[Name, ...] = ()
    intake_memory_mb: int | None = Field(default=None, gt=0)
    intake_deadline_s: float = Field(default=1800, gt=0)

    @field_validator("hosts")
    @classmethod
    def _bare_names(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not (is_address(host) or re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,251}[A-Za-z0-9])?", host)):
                raise ValueError(f"{host!r} must be a host name or an IP address, with no scheme or port")
        return hosts

    @field_validator("also_at", "brokers")
    @classmethod
    def _endpoints(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(Endpoint.from_text(text)) for text in texts)

    @field_validator("database")
    @classmethod
    def _postgres(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"postgres(ql)?://([^@/]*@)?(\[[^]]+\]|[^@/:]*)(:\d{1,5})?/[^@]+", url):
            raise ValueError("write it as postgresql://USER:PASSWORD@HOST/NAME, with @ as %40 and / as %2F")
        return url

    @field_validator("bind")
    @classmethod
    def _address(cls, bind: str) -> str:
        return str(ipaddress.ip_address(bind))

    @property
    def urls(self) -> tuple[str, ...]:
        own = tuple(f"https://{Endpoint(host=host, port=self.https_port)}" for host in self.hosts)
        return (self.public_url.rstrip("/"),) if self.public_url else own

    @property
    def url(self) -> str:
        return self.urls[0]

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return self.endpoints_for("")

    def endpoints_for(self, device: str) -> tuple[Endpoint, ...]:
        """List the broker's addresses for a device.

        Each device starts at another node of an outside broker, to spread the load.
        """
        first = shard_of(device) % max(1, len(self.brokers))
        outside = tuple(map(Endpoint.from_text, self.brokers[first:] + self.brokers[:first]))
        own = tuple(Endpoint(host=host, port=self.mqtt_port) for host in self.hosts)
        return (*(outside or own), *map(Endpoint.from_text, self.also_at))

    @property
    def own_endpoints(self) -> tuple[Endpoint, ...]:
        """Where the server itself reaches the broker."""
        return tuple(map(Endpoint.from_text, self.brokers)) or (Endpoint(host=self.own_address, port=self.mqtt_port),)

    @property
    def may_have_replicas(self) -> bool:
        return bool(self.database and self.s3_url and self.brokers)

    @property
    def dashboard(self) -> str:
        return (self.dashboard_url or self.url).rstrip("/")

    @property
    def own_address(self) -> str:
        """Where this machine reaches its own listeners."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.bind, self.bind)


def load_config(home: Home) -> Config:
    if not home.config.exists():
        raise JetfleetError(f"{home.root} holds no server.", "Run `jetfleet server init` first, or give its --dir.")
    return read_settings(home.config, Config)


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
