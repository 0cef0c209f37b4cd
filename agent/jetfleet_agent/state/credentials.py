"""The device's key and certificate, and whom it trusts. They are plain files, so that they outlive a lost database."""

import ssl
import tempfile
from pathlib import Path

from pydantic import ValidationError

from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.enrolment import Endpoint, Identity, Trust
from jetfleet_protocol.errors import BadMessage, JetfleetError
from jetfleet_protocol.link import mutual_tls
from jetfleet_protocol.storage import write_atomically


class Credentials:
    def __init__(self, layout: Layout) -> None:
        self.key = layout.identity / "device.key"
        self.certificate = layout.identity / "device.crt"
        self.ca = layout.identity / "ca.crt"
        self._identity = layout.identity / "identity.json"
        self._root, self._run = layout.root, layout.run

    @property
    def enrolled(self) -> bool:
        return self._identity.exists()

    def identity(self) -> Identity:
        try:
            return Identity.model_validate_json(self._identity.read_bytes())
        except FileNotFoundError:
            raise JetfleetError(
                f"No device is enrolled in {self._root}.",
                "Run `jetfleet token create` on the server, then `jetfleet-agent enroll TOKEN` here.",
            ) from None
        except ValidationError:
            raise JetfleetError(f"{self._identity} is damaged.", "Enrol again, with --force.") from None

    def endpoints(self, configured: str | None) -> tuple[Endpoint, ...]:
        return (Endpoint.from_text(configured),) if configured else self.identity().endpoints

    def tls(self) -> ssl.SSLContext:
        try:
            return mutual_tls(self.ca, self.certificate, self.key)
        except OSError as error:
            raise JetfleetError(
                f"The keys in {self.key.parent} are damaged: {error}.", "Enrol again, with --force."
            ) from None

    def clone_of(self, serial: str | None) -> str | None:
        """Return the id of the device that this card was copied from.

        An unreadable serial number is no evidence of a copy.
        """
        identity = self.identity()
        return identity.device if serial and identity.serial and serial != identity.serial else None

    def save(self, identity: Identity, certificate: str, ca: str) -> None:
        for path, content in (
            (self.ca, ca),
            (self.certificate, certificate),
            (self._identity, identity.model_dump_json(indent=2)),  # last: it marks enrolment
        ):
            if not path.exists() or path.read_bytes() != content.encode():
                write_atomically(path, content.encode())

    def follow(self, trust: Trust, working: Endpoint | None) -> None:
        """Store new keys, certificates and addresses. Wherever this is cut off, the server still accepts the files."""
        with tempfile.TemporaryDirectory(dir=self._run) as scratch:
            (ca := Path(scratch, "ca")).write_text(trust.authority)
            (certificate := Path(scratch, "own")).write_text(own := trust.certificate or self.certificate.read_text())
            try:
                mutual_tls(ca, certificate, self.key)
            except ssl.SSLError:
                raise BadMessage("The certificate in a document does not fit this device's key.") from None
        # A mistyped address must not strand it, so the one that works stays until another has.
        endpoints = tuple(dict.fromkeys([*trust.endpoints, *([working] if working else self.identity().endpoints)]))
        changes = {"trusted_keys": trust.trusted_keys, "endpoints": endpoints, "urls": trust.urls}
        self.save(self.identity().model_copy(update=changes), own, trust.authority)
