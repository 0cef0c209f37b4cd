"""The one exchange that a device makes over HTTPS: a token and a signing request for a certificate."""

import base64
import hashlib
import ssl
import zlib

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.names import Name

TOKEN_PREFIX = "jf1_"
CA_PATH = "/api/v1/ca"
ENROL_PATH = "/api/v1/enrolments"


class Endpoint(Value):
    host: str
    port: int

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


class EnrolmentResponse(Value):
    identity: Identity
    certificate: str
