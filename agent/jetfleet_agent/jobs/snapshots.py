"""Frames from a camera's URL for a still."""

import time
from collections.abc import Iterator

import httpx

from jetfleet_agent.jobs.sources import MAX_FRAME_BYTES, TIMEOUT_S, Frame, Source
from jetfleet_protocol.errors import JetfleetError


class Snapshot(Source):
    def __init__(self, address: str) -> None:
        url = httpx.URL(address)
        self._url, self._credentials = url.copy_with(userinfo=b""), (url.username, url.password)
        self._http = httpx.Client(timeout=TIMEOUT_S, trust_env=False, auth=self._credentials if url.username else None)

    def frames(self) -> Iterator[Frame]:
        try:
            content = self._fetch()
        except httpx.HTTPError as error:  # its text can hold the address, and that a secret
            status = (
                f"HTTP {error.response.status_code}"
                if isinstance(error, httpx.HTTPStatusError)
                else type(error).__name__
            )
            raise JetfleetError(
                f"The snapshot failed: {status}.", "Check the camera, and its URL in agent.toml."
            ) from None
        yield Frame(content)

    def close(self) -> None:
        self._http.close()

    def _fetch(self) -> bytes:
        deadline, content = time.monotonic() + TIMEOUT_S, bytearray()
        with self._http.stream("GET", self._url) as response:
            wants_digest = response.headers.get("www-authenticate", "").lower().startswith("digest")
            if wants_digest and self._credentials[0] and not isinstance(self._http.auth, httpx.DigestAuth):
                self._http.auth = httpx.DigestAuth(*self._credentials)  # as many cameras do
                return self._fetch()
            for block in response.raise_for_status().iter_bytes():
                content += block
                if len(content) > MAX_FRAME_BYTES or time.monotonic() > deadline:
                    raise JetfleetError(
                        "The snapshot does not end.", "Give the camera's URL for a still, not a stream."
                    )
        return bytes(content)
