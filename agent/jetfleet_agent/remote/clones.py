"""A copy of a device's card on another module. It serves on, and leaves the connection to the original."""

import ssl
from contextlib import suppress

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from jetfleet_agent.state.credentials import Credentials
from jetfleet_protocol.enrolment import CLONES_PATH, CloneReport, Endpoint

TIMEOUT_S = 30
CLONE_REPORT_INTERVAL_S = 900


def report_clone(credentials: Credentials, serial: str) -> None:
    """Over HTTPS, since the broker would drop the original for it."""
    import httpx  # a tenth of an idle agent's memory

    identity, key = credentials.identity(), serialization.load_pem_private_key(credentials.key.read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    report = CloneReport(device=identity.device, serial=serial)
    report = report.model_copy(update={"signature": key.sign(report.signed_bytes, ec.ECDSA(hashes.SHA256())).hex()})
    for endpoint in identity.endpoints:
        url = f"https://{Endpoint(host=endpoint.host, port=identity.https_port)}{CLONES_PATH}"
        with suppress(httpx.HTTPError):
            tls = ssl.create_default_context(cafile=credentials.ca)
            if httpx.post(url, json=report.model_dump(), verify=tls, timeout=TIMEOUT_S).is_success:
                return
