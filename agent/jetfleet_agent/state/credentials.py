"""The device's key and certificate, and whom it trusts. Plain files, so that they outlive a lost database."""

from pydantic import ValidationError

from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.enrolment import Identity
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import write_atomically


class Credentials:
    def __init__(self, layout: Layout) -> None:
        self.key = layout.identity / "device.key"
        self.certificate = layout.identity / "device.crt"
        self.ca = layout.identity / "ca.crt"
        self._identity = layout.identity / "identity.json"
        self._root = layout.root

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

    def save(self, identity: Identity, certificate: str, ca: str) -> None:
        write_atomically(self.ca, ca.encode())
        write_atomically(self.certificate, certificate.encode())
        write_atomically(self._identity, identity.model_dump_json(indent=2).encode())  # last: it marks enrolment
