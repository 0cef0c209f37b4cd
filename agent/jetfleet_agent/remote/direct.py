"""Send HTTPS requests that are signed with the device's key. They use urllib, since httpx would stay in memory."""

import ssl
from http.client import HTTPException
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from jetfleet_agent.state.credentials import Credentials
from jetfleet_protocol.encoding import MAX_ATTACHMENT_BYTES
from jetfleet_protocol.enrolment import SIGNATURE_HEADER, signed_request

TIMEOUT_S = 10


class Answer(NamedTuple):
    tag: str
    content: bytes


def call(credentials: Credentials, method: str, path: str, body: bytes | None = None, **query: str) -> Answer | None:
    """Send one signed request. Return None if the server refuses it or cannot be reached."""
    identity, key = credentials.identity(), serialization.load_pem_private_key(credentials.key.read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    text, tls = urlencode({"device": identity.device, **query}), ssl.create_default_context(cafile=credentials.ca)
    signature = key.sign(signed_request(method, path, text), ec.ECDSA(hashes.SHA256())).hex()
    headers = {SIGNATURE_HEADER: signature, "Content-Type": "application/octet-stream"}
    for url in identity.urls:
        request = Request(f"{url}{path}?{text}", body, headers, method=method)
        try:
            with urlopen(request, timeout=TIMEOUT_S, context=tls) as response:
                return Answer(response.headers.get("ETag", "").strip('"'), response.read(MAX_ATTACHMENT_BYTES))
        except HTTPError as refusal:
            refusal.close()
            return None
        except (OSError, HTTPException):
            continue
    return None
