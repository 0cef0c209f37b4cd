"""Trading an enrolment token for a certificate. The private key is made here and never leaves."""

import re
import socket
import ssl
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from jetfleet_agent.host.system import module_serial
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.enrolment import ENROL_PATH, EnrolmentRequest, EnrolmentResponse, EnrolmentToken, Identity
from jetfleet_protocol.https import fetch_ca, raise_refusal, reaching
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.storage import write_atomically


def enrol(layout: Layout, host_root: Path, token: EnrolmentToken, chosen_id: str | None) -> Identity:
    credentials, serial = Credentials(layout), module_serial(host_root)
    # Kept across tries, so that the server knows a repeat after a lost answer and spends no second use.
    # It is named after the board, so that the copies of a card that has tried to enrol each make their own.
    pending_key = credentials.key.with_suffix(f".{digest_of(serial, _default_id(serial))[:12]}.pending")
    for other in set(layout.identity.glob("*.pending")) - {pending_key}:
        other.unlink()
    request = EnrolmentRequest(
        secret=token.secret,
        device=checked_name(chosen_id, "device id") if chosen_id else _default_id(serial),
        id_was_chosen=bool(chosen_id),
        serial=serial,
        signing_request=signing_request(pending_key),
    )
    ca = fetch_ca(token.url, token.ca_fingerprint)
    with reaching(token.url):
        response = httpx.post(
            token.url + ENROL_PATH, json=request.model_dump(), verify=ssl.create_default_context(cadata=ca), timeout=60
        )
    raise_refusal(response)
    granted = EnrolmentResponse.model_validate_json(response.content)
    layout.desired.unlink(missing_ok=True)  # it was signed for the identity that this one replaces
    layout.revocations.unlink(missing_ok=True)
    write_atomically(credentials.key, pending_key.read_bytes(), 0o600)
    credentials.save(granted.identity.model_copy(update={"serial": serial}), granted.certificate, granted.authority)
    pending_key.unlink()
    return granted.identity


def _default_id(serial: str | None) -> str:
    """Name the device by its serial number if it has one, since Jetsons flashed from one image share a host name."""
    if serial:
        return f"jetson-{serial}"
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-")[:64] or "device"


def signing_request(path: Path) -> str:
    if not path.exists():
        pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        write_atomically(path, pem, 0o600)
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM).decode()
