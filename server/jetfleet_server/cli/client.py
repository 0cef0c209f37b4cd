"""The operator's connection to the server."""

import ssl
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.https import raise_refusal, reaching
from jetfleet_server.core.operator_config import OperatorConfig, load_operator_config

T = TypeVar("T")

TIMEOUT_S = 60


class Api:
    def __init__(self, config: OperatorConfig | None = None) -> None:
        config = config or load_operator_config()
        try:
            tls = ssl.create_default_context(cafile=config.ca)
        except OSError as error:
            raise JetfleetError(
                f"Cannot read the CA at {config.ca}: {error.strerror}.",
                "Copy ca.crt from the server's folder to that path.",
            ) from None
        self._url = config.url
        with reaching(self._url):
            headers = {"Authorization": f"Bearer {config.token}"}
            self._http = httpx.Client(base_url=f"{config.url}/api/v1", verify=tls, headers=headers)

    def __enter__(self) -> "Api":
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def get(self, answer: type[T], *path: object, **query: Any) -> T:
        return self.call("GET", answer, *path, query=query)

    def post(self, answer: type[T], *path: object, body: BaseModel | None = None) -> T:
        return self.call("POST", answer, *path, json=body and body.model_dump(mode="json"))

    def call(self, method: str, answer: type[T], *path: object, **options: Any) -> T:
        return TypeAdapter(answer).validate_json(self.send(method, *path, **options).content)

    def send(
        self,
        method: str,
        *path: object,
        query: dict[str, Any] | None = None,
        wait_s: float | None = TIMEOUT_S,
        **options: Any,
    ) -> httpx.Response:
        parts = [str(part) for part in path]
        if any(part in ("", ".", "..") or "/" in part for part in parts):
            raise JetfleetError("A name is empty or holds a slash.", "Check the command's arguments.")
        with reaching(self._url):
            response = self._http.request(
                method,
                "/" + "/".join(quote(part, safe="", errors="replace") for part in parts),
                params={key: value for key, value in (query or {}).items() if value is not None},
                timeout=httpx.Timeout(TIMEOUT_S, read=wait_s),
                **options,
            )
        raise_refusal(response)
        return response
