"""The last desired state that the server signed."""

import logging
import threading
from pathlib import Path

from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.signing import verify
from jetfleet_protocol.storage import write_atomically

log = logging.getLogger(__name__)


class Documents:
    def __init__(self, path: Path, credentials: Credentials) -> None:
        self._path, self._credentials = path, credentials
        self.current: Desired | None = None
        self.signed = b""
        self._unsaved: tuple[Desired, bytes] | None = None
        self._lock = threading.Lock()
        try:
            self.current = self._open(signed := path.read_bytes())
            self.signed = signed
        except FileNotFoundError:
            pass
        except BadMessage as error:
            log.warning("Ignoring %s until the server sends a new one: %s", path, error)

    def accept(self, payload: bytes) -> None:
        """Take a newer document. Raises BadMessage for one that is forged, another device's, or replayed."""
        desired = self._open(payload)
        with self._lock:
            latest = self._unsaved[0] if self._unsaved else self.current
            if latest and desired.position < latest.position:
                raise BadMessage(
                    f"A desired message at {tuple(desired.position)} is older than {tuple(latest.position)}."
                )
            if not latest or desired.position > latest.position:
                self._unsaved = desired, payload

    def save(self) -> bool:
        """Write a newly accepted document, and return whether there was one.

        It takes effect only once it is on disk, or a reboot would bring the previous one back.
        """
        with self._lock:
            if self._unsaved is None:
                return False
            try:
                self._keep_key_change(*self._unsaved)
                write_atomically(self._path, self._unsaved[1])
            except OSError:  # the device reports that by itself
                return False
            (self.current, self.signed), self._unsaved = self._unsaved, None
            return True

    def _keep_key_change(self, desired: Desired, signed: bytes) -> None:
        """The root helper has keys of its own, and follows each change from the signed document that made it."""
        if desired.trust and set(desired.trust.trusted_keys) != set(self._credentials.identity().trusted_keys):
            (folder := Layout(self._path.parent).key_changes).mkdir(0o700, exist_ok=True)
            write_atomically(folder / digest_of(desired.trust.trusted_keys), signed)

    def _open(self, payload: bytes) -> Desired:
        identity = self._credentials.identity()
        desired, _ = verify(identity.trusted_keys, Desired, payload)
        if desired.device != identity.device:
            raise BadMessage(f"A desired message was signed for {desired.device}, not for this device.")
        return desired
