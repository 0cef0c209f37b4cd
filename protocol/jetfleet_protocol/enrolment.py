"""What a device says over HTTPS: a token and a signing request for a certificate; later, requests that it signs."""

import base64
import hashlib
import re
import ssl
import zlib

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.names import Name

KEEPALIVE_S = 60
TOKEN_PREFIX = "jf1_"
CA_PATH = "/api/v1/ca"
ENROL_PATH = "/api/v1/enrolments"
CLONES_PATH = "/api/v1/clones"
TIMINGS_PATH = "/api/v1/timing-caches"
SIGNATURE_HEADER = "Jetfleet-Signature"


class Endpoint(Value):
    host: str
    port: int

    @classmethod
    def from_text(cls, text: str) -> "Endpoint":
        found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9._-]{1,253})):([0-9]{1,5})", text.strip())
        if not found or not 0 < int(found[3]) < 65536:
            raise ValueError(f"{text[:80]!r} must be HOST:PORT, with an IPv6 address in brackets")
        return cls(host=found[1] or found[2], port=int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class EnrolmentToken(Value):
    url: str
    ca_fingerprint: str
    secret: str

    def to_text(self) -> str:
        body = f"{self.url} {self.ca_fingerprint} {self.secret}".encode()
        return TOKEN_PREFIX + base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")

    @classmethod
    def from_text(cls, text: str) -> "EnrolmentToken":
        # Mail and chat wrap long lines and add quotes.
        compact = "".join(text.split()).strip("\"'`\ufeff\u2018\u2019\u201c\u201d").removeprefix(TOKEN_PREFIX)
        try:
            raw = base64.urlsafe_b64decode(compact + "==")
            url, fingerprint, secret = raw[:-4].decode().split(" ")
            if raw[-4:] == _checksum(raw[:-4]):
                return cls(url=url, ca_fingerprint=fingerprint, secret=secret)
        except ValueError:
            pass
        raise JetfleetError(
            "That is not a whole enrolment token.",
            f"Copy all of the line that `jetfleet token create` prints; it starts with {TOKEN_PREFIX}.",
        )


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")


def fingerprint_of(certificate_pem: str) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate_pem)).hexdigest()


class EnrolmentRequest(Value):
    secret: str = Field(max_length=200)
    signing_request: str = Field(max_length=8192)
    device: Name
    id_was_chosen: bool = False
    serial: Name | None = None


class Identity(Value):
    """Who a device is and whom it trusts. Keys and endpoints are lists, so that either can be replaced."""

    device: Name
    trusted_keys: tuple[str, ...]
    endpoints: tuple[Endpoint, ...] = Field(min_length=1)
    urls: tuple[str, ...]
    serial: str | None = None  # of the module that enrolled


class Trust(Value):
    """What a signed document may replace of a device's identity."""

    trusted_keys: tuple[str, ...] = Field(min_length=1)
    endpoints: tuple[Endpoint, ...] = Field(min_length=1)
    urls: tuple[str, ...]
    authority: str
    certificate: str | None = None  # for the key that it has


def signed_request(method: str, path: str, query: str) -> bytes:
    """What a device signs with its key. The query names it, and the digest of any body."""
    return f"jetfleet https\n{method} {path}?{query}".encode()


class EnrolmentResponse(Value):
    identity: Identity
    certificate: str
    authority: str  # after a rotation, newer than the token's
