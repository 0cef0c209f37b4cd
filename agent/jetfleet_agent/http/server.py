"""The routes, on the standard library's server: an agent has no room for a web framework."""

import logging
import re
import socket
import socketserver
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException, parse_headers
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from pydantic_core import to_json

from jetfleet_agent.answers.pictures import decode_picture
from jetfleet_agent.answers.records import predicted
from jetfleet_agent.http import bodies
from jetfleet_agent.http.peers import Address, refusal_for
from jetfleet_client import BadInput, Client, InferenceError, UnknownModel
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import installed_version

log = logging.getLogger(__name__)

USUAL_PORT = 8471
MAX_BODY_BYTES = 256 << 20
MAX_JSON_BYTES = 32 << 20
MAX_CONNECTIONS = 32
REFUSAL_S = 2
HEAD_LENGTH = "Inference-Header-Content-Length"
MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer|/predict)?")
CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;.*)?\r\n")
LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.I)


class Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(
        self, port: int, client: Client, platform: Callable[[], str], refusal: Callable[[Address, Address], str | None]
    ) -> None:
        self._refusal = refusal
        super().__init__(("127.0.0.1", port), Handler)
        self.client, self.platform, self._places = client, platform, threading.Semaphore(MAX_CONNECTIONS)

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError):
            if refusal := self._refusal(client_address, request.getsockname()):
                _refuse(request, refusal)
                return
            if not self._places.acquire(blocking=False):
                request.sendall(b"HTTP/1.1 503 Too many connections\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                return
            try:
                super().finish_request(request, client_address)
            finally:
                self._places.release()


def _refuse(connection: socket.socket, text: str) -> None:
    body = to_json({"error": text})
    head = f"HTTP/1.1 403 Forbidden\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    connection.sendall(f"{head}Connection: close\r\n\r\n".encode() + body)
    # Closing over an unread request would reset the connection, and the client would never see the remedy.
    connection.settimeout(REFUSAL_S)
    deadline = time.monotonic() + REFUSAL_S
    while connection.recv(1 << 16) and time.monotonic() < deadline:
        pass


class Handler(BaseHTTPRequestHandler):
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 120, True
    server: Listener

    def do_GET(self) -> None:
        try:
            self._route(self._read_body())
        except Refusal as refusal:
            self._send_json({"error": str(refusal)}, refusal.status)
        except (JetfleetError, BadInput) as error:
            self._send_json({"error": str(error)}, 400)
        except InferenceError as error:
            missing = isinstance(error, UnknownModel) or error.kind == "build_only"
            self._send_json({"error": str(error)}, 404 if missing else 503 if error.retryable else 500)

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing, because a line for each request would wear the SD card out."""

    def _read_body(self) -> bytes:
        keep_open, self.close_connection = not self.close_connection, True  # unless the body is read to its end
        # A web page in a browser on the device can reach loopback too.
        if "origin" in self.headers or not LOOPBACK.fullmatch(self.headers.get("host", "localhost")):
            raise Refusal(403, "Only programs on this device may ask, at localhost.")
        length = self.headers.get("content-length", "0")
        coding = self.headers.get("transfer-encoding", "").strip().lower()
        if coding not in ("", "chunked") or not re.fullmatch(r"[0-9]{1,18}", length):
            raise Refusal(411, "The request must state its Content-Length, or be chunked.")
        limit = MAX_BODY_BYTES if HEAD_LENGTH in self.headers else MAX_JSON_BYTES
        too_large = Refusal(
            413,
            f"JSON or a picture may have {MAX_JSON_BYTES >> 20} MiB, and binary tensors {MAX_BODY_BYTES >> 20}.",
        )
        if int(length) > limit:
            raise too_large
        body = self._read_chunks(limit, too_large) if coding else self.rfile.read(int(length))
        self.close_connection = not keep_open
        if self.headers.get("content-encoding", "identity") != "identity":
            try:
                body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
            except zlib.error:
                raise Refusal(415, "The body is neither gzip nor deflate.") from None
        if len(body) > limit:
            raise too_large
        return body

    def _read_chunks(self, limit: int, too_large: Refusal) -> bytes:
        body = bytearray()
        while found := CHUNK_HEAD.fullmatch(self.rfile.readline(1024)):
            if not (size := int(found[1], 16)):
                with suppress(HTTPException):
                    parse_headers(self.rfile)  # the trailers
                    return bytes(body)
                break
            if len(body) + size > limit:
                raise too_large
            body += self.rfile.read(size)
            if self.rfile.read(2) != b"\r\n":
                break
        raise Refusal(400, "The chunked body is malformed or cut short.")

    def _route(self, body: bytes) -> None:
        (path, _, query), client = self.path.partition("?"), self.server.client
        found = MODEL_ROUTE.fullmatch(path := path.rstrip("/"))
        action = found[3] if found and self.command == "POST" else None
        if found and action == "/infer":
            self._infer(found[1], found[2], body)
        elif found and action == "/predict":
            self._predict(found[1], found[2], body, dict(parse_qsl(query, keep_blank_values=True)))
        elif found and self.command == "GET" and found[3] in (None, "/ready"):
            self._describe(*found.groups())
        elif path == "/v2":
            self._send_json({"name": "jetfleet", "version": installed_version(), "extensions": ["binary_tensor_data"]})
        elif path == "/v2/health/live":
            self._send_json({"live": True})
        elif path == "/v2/health/ready":
            ready = all(model["state"] == "serving" for model in client.models().values())
            self._send_json({"ready": ready}, 200 if ready else 503)
        elif path == "/v2/repository/index":
            models = client.models().items()
            self._send_json(
                [
                    {"name": n, "version": str(m["version"]), "state": "READY" if _ready(m) else "UNAVAILABLE"}
                    for n, m in models
                ]
            )
        else:
            remedy = "Inference is POST /v2/models/NAME/predict for a picture, or /infer for tensors."
            raise Refusal(404, f"There is no {self.command} {path[:200]}. {remedy}")

    def _describe(self, name: str, version: str | None, ready: str | None) -> None:
        models = self.server.client.models()
        if name not in models:
            raise Refusal(404, f"No model {name!r} is active on this device. Active: {', '.join(models) or 'none'}.")
        _require_version(name, version, models[name]["version"])
        if ready:
            self._send_json({"name": name, "ready": _ready(models[name])}, 200 if _ready(models[name]) else 503)
        else:
            self._send_json(bodies.metadata(name, models[name], self.server.platform()))

    def _infer(self, name: str, version: str | None, body: bytes) -> None:
        length = self.headers.get(HEAD_LENGTH)
        if length is not None and not (
            re.fullmatch(r"[0-9]{1,9}", length) and int(length) <= min(len(body), MAX_JSON_BYTES)
        ):
            raise Refusal(400, f"{HEAD_LENGTH} must be the length of the request's JSON.")
        envelope, inputs = bodies.read_request(body, None if length is None else int(length))
        result = self.server.client.infer(name, inputs)
        _require_version(name, version, result.version)
        self._send(200, *bodies.write_response(envelope, result))

    def _predict(self, name: str, version: str | None, body: bytes, query: dict[str, str]) -> None:
        try:
            threshold = float(query.pop("threshold")) if "threshold" in query else None
        except ValueError:
            raise Refusal(400, "The threshold is no number. Write it as ?threshold=0.5.") from None
        if query:
            raise Refusal(400, f"There is no parameter {min(query)[:50]!r}. The only one is threshold.")
        rgb = decode_picture(body, "The body", "Send one JPEG or PNG as it is, as with curl --data-binary @photo.jpg.")
        answer = self.server.client.predict(name, rgb, "rgb", threshold)
        _require_version(name, version, answer.version)
        self._send_json({key: value for key, value in predicted(answer).items() if key not in ("type", "outputs")})

    def _send_json(self, value: object, status: int = 200) -> None:
        self._send(status, to_json(value), ())

    def _send(self, status: int, head: bytes, tensors: Sequence[memoryview]) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", "application/octet-stream" if tensors else "application/json")
        self.send_header("Content-Length", str(len(head) + sum(map(len, tensors))))
        if tensors:
            self.send_header(HEAD_LENGTH, str(len(head)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"".join([head, *tensors]))


def _ready(model: dict[str, Any]) -> bool:
    return model["state"] == "serving" and not model["build_only"]


def _require_version(name: str, wanted: str | None, active: int) -> None:
    if wanted not in (None, str(active)):
        raise Refusal(404, f"The active version of {name} is {active}. Leave the version out to follow rollouts.")


@contextmanager
def serve_http(
    port: int | None, users: Collection[str | int], state_dir: Path, platform: Callable[[], str]
) -> Iterator[str | None]:
    """Serve the API, and yield its URL. With no port chosen, a second agent on one machine takes any free port."""
    with Client(state_dir, reconnect_for=1, spin=False) as client:
        listener = None
        for candidate in (USUAL_PORT, 0) if port is None else (port,):
            try:
                listener = Listener(candidate, client, platform, partial(refusal_for, state_dir=state_dir, also=users))
                break
            except OSError as error:
                cause = f"port {candidate}: {error.strerror}"
        if listener is None:
            log.warning("Cannot serve HTTP on %s. Set http_port in agent.toml.", cause)
            yield None
            return
        with listener:
            threading.Thread(target=listener.serve_forever, args=(3600,), name="http", daemon=True).start()
            yield f"http://127.0.0.1:{listener.server_address[1]}"
