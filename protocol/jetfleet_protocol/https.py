"""Reaching the server's HTTPS API, with httpx's errors turned into ones that name a remedy."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from jetfleet_protocol.enrolment import CA_PATH, fingerprint_of
from jetfleet_protocol.errors import JetfleetError


class ServerUnreachable(JetfleetError):
    """The server did not answer. Unlike a refusal, this is worth another try."""

    code = "unreachable"


CODES = {401: "denied", 403: "forbidden", 404: "not_found", 429: "busy", 503: "timeout"}
PROXY_FAILURES = (502, 503, 504)


@contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise JetfleetError(
                f"The certificate of {url} is not trusted: {error}.",
                "Use one of the names under `hosts` in the server's server.toml, and that server's CA.",
            ) from None
        raise ServerUnreachable(
            f"Cannot reach the server at {url}: {str(error) or type(error).__name__}.",
            "Check that `jetfleet server run` is running there and that its port is open.",
        ) from None


def raise_refusal(response: httpx.Response) -> None:
    if response.is_success:
        return
    status = response.status_code
    code = CODES.get(status, "server_error" if status >= 500 else "refused")
    try:
        body = response.json()
        error = JetfleetError(body["cause"], body["remedy"], code)
    except (ValueError, KeyError, TypeError):
        cause = f"The server answered {status} {response.reason_phrase}."
        if status in PROXY_FAILURES:
            raise ServerUnreachable(cause, "Check that the server behind the proxy is running.") from None
        error = JetfleetError(cause, "Its log says why.", code)
    raise error


def fetch_ca(url: str, fingerprint: str) -> str:
    """Get the CA over a connection that cannot be verified yet. The fingerprint is what vouches for it."""
    with reaching(url):
        response = httpx.get(url + CA_PATH, params={"fingerprint": fingerprint}, verify=False, timeout=60)
    raise_refusal(response)
    try:
        # Only the bytes that were hashed are trusted, not whatever else the text held.
        certificate = ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(response.text))
        if fingerprint_of(certificate) == fingerprint:
            return certificate
    except ValueError:
        pass
    raise JetfleetError(
        f"The server at {url} is not the one that issued this token: its CA differs.",
        "Create a token on that server, or check whether a proxy intercepts TLS.",
    )
