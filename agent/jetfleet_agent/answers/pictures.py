"""Decode compressed pictures, also for the client, which has only NumPy."""

import io
import os
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jetfleet_client import wire
from jetfleet_client.channel import LATENCY, Channel, pack, tensors_in
from jetfleet_client.locations import picture_socket, short_address
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.tensors import Array

MAX_CONNECTIONS = 32
PATIENCE_S = 10
REMEDY = "Give one whole JPEG or PNG."
_decoding = threading.Semaphore(2)  # the largest picture takes some 600 MB while it is decoded


def decode_picture(content: bytes, what: str = "The picture", remedy: str | None = REMEDY) -> Array:
    """Return the picture as RGB. With no remedy, an error lists the formats, arrays among them."""
    from jetfleet_protocol.images import open_image  # Pillow stays unloaded on devices that never need it

    with _decoding:
        return open_image(io.BytesIO(content), what, remedy)


class Listener(socketserver.ThreadingUnixStreamServer):
    socket_type, daemon_threads, request_queue_size = socket.SOCK_SEQPACKET, True, 1024
    places = threading.Semaphore(MAX_CONNECTIONS)


class Handler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        channel, admitted = Channel(self.request), Listener.places.acquire(blocking=False)
        self.request.settimeout(PATIENCE_S)
        try:
            with suppress(OSError, EOFError, KeyError, wire.BadFrame):
                layout = wire.parse_header(channel.receive().tobytes())[1]
                busy = pack({"error": "busy", "message": f"The agent is already decoding {MAX_CONNECTIONS} pictures."})
                reply = _decoded(channel, tensors_in(channel.theirs, layout)["picture"]) if admitted else busy
                channel.send(LATENCY.pack(0) + reply)
        finally:
            if admitted:
                Listener.places.release()


def _decoded(channel: Channel, picture: wire.Tensor) -> bytes:
    try:
        rgb = decode_picture(bytes(picture.data[: wire.MAX_PICTURE_BYTES]))
    except JetfleetError as error:
        return pack({"error": "bad_input", "message": str(error)})
    return pack({}, channel.write({"rgb": wire.from_array(rgb)}))


@contextmanager
def serve_pictures(state_dir: Path) -> Iterator[None]:
    """Answer the same users as the inference socket does."""
    path = picture_socket(str(state_dir))
    Path(path).unlink(missing_ok=True)
    with short_address(path) as address:
        listener = Listener(address, Handler)
    with listener:
        os.chmod(path, 0o660)
        threading.Thread(target=listener.serve_forever, args=(3600,), name="pictures", daemon=True).start()
        yield
