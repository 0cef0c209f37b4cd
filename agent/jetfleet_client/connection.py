"""One connection to the serving process."""

import socket
from contextlib import suppress
from typing import Mapping, Optional

from jetfleet_client import wire
from jetfleet_client.errors import Unavailable, error_for
from jetfleet_client.locations import short_address

DISCONNECTED = "disconnected"
TIMED_OUT = "timed_out"


class Connection:
    """Carries one request at a time."""

    def __init__(self, path: str, timeout: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._stream = self._socket.makefile("rwb")
        self._socket.settimeout(timeout)
        try:
            with short_address(path) as address:
                self._socket.connect(address)
        except OSError as error:
            self.close()
            if isinstance(error, PermissionError):
                raise Unavailable(
                    "Not allowed to use {}. Add this user to the group jetfleet and log in again.".format(path),
                    "denied",
                ) from None
            raise Unavailable(
                "Nothing is serving at {}. Check `jetfleet-agent status`, or set JETFLEET_STATE_DIR to the "
                "agent's state folder.".format(path),
                DISCONNECTED,
            ) from None

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def call(self, header: wire.Header, tensors: Optional[Mapping[str, wire.Tensor]] = None) -> wire.Frame:
        try:
            wire.write_frame(self._stream, header, tensors)
            reply, outputs = wire.read_frame(self._stream)
        except BaseException as error:
            self.close()  # or a late answer would be taken for the next request's
            if isinstance(error, socket.timeout):
                raise Unavailable("The serving process did not answer in time.", TIMED_OUT) from None
            if isinstance(error, (OSError, EOFError, wire.BadFrame)):
                raise Unavailable("The serving process ended during the request.", DISCONNECTED) from None
            raise
        if "error" in reply:
            raise error_for(reply["error"], reply["message"])
        return reply, outputs

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.abandon()

    def abandon(self) -> None:
        """Let go without ending the connection for another process that shares it."""
        with suppress(OSError):
            self._stream.close()
        self._socket.close()
