"""The last desired state that the server signed."""

import logging
from pathlib import Path

from jetfleet_protocol.enrolment import Identity
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.signing import verify
from jetfleet_protocol.storage import write_atomically

log = logging.getLogger(__name__)


class Documents:
    def __init__(self, path: Path, identity: Identity) -> None:
        self._path, self._identity = path, identity
        self.current: Desired | None = None
        try:
            self.current = self._open(path.read_bytes())
        except FileNotFoundError:
            pass
        except BadMessage as error:
            log.warning("Ignoring %s until the server sends a new one: %s", path, error)

    def accept(self, payload: bytes) -> None:
        """Keep a newer document. Raises BadMessage for one that is forged, another device's, or replayed."""
        desired = self._open(payload)
        if self.current and desired.position == self.current.position:
            return
        if self.current and desired.position < self.current.position:
            raise BadMessage(
                f"A desired message at {tuple(desired.position)} is older than {tuple(self.current.position)}."
            )
        write_atomically(self._path, payload)
        self.current = desired

    def _open(self, payload: bytes) -> Desired:
        desired, _ = verify(self._identity.trusted_keys, Desired, payload)
        if desired.device != self._identity.device:
            raise BadMessage(f"A desired message was signed for {desired.device}, not for this device.")
        return desired
