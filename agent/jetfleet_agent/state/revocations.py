"""The server's signed list of revocations, which devices keep because a backup may lack its latest entries."""

from contextlib import suppress
from pathlib import Path

from jetfleet_agent.state.credentials import Credentials
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Revocations
from jetfleet_protocol.signing import short_digest, verify
from jetfleet_protocol.storage import write_atomically


class RevocationList:
    def __init__(self, path: Path, credentials: Credentials) -> None:
        self._path, self._credentials = path, credentials
        self.digest = short_digest(self._read()[0])

    def accept(self, payload: bytes) -> bytes | None:
        """Keep the list, unless it lacks an entry of the one that is held. Return that one then, to be sent back."""
        _, entries = verify(self._credentials.identity().trusted_keys, Revocations, payload)
        signed, held = self._read()
        if held - set(entries.split()):
            return signed
        with suppress(OSError):  # the device reports a full disk by itself, and the list comes again
            write_atomically(self._path, payload, 0o600)
            self.digest = short_digest(payload)
        return None

    def _read(self) -> tuple[bytes, set[bytes]]:
        """A damaged list counts as none. One that a retired key signed is replaced by the next."""
        with suppress(OSError, BadMessage):
            signed = self._path.read_bytes()
            return signed, set(verify(self._credentials.identity().trusted_keys, Revocations, signed)[1].split())
        return b"", set()
