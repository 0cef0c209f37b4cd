"""Answer the server's requests to run an input or to send logs."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jetfleet_agent.answers.local_inference import LocalInference
from jetfleet_agent.remote.uplink import Uplink
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import Outbox
from jetfleet_client import InferenceError
from jetfleet_protocol import tensors
from jetfleet_protocol.errors import BadMessage, JetfleetError
from jetfleet_protocol.messages import Reply, Request
from jetfleet_protocol.signing import verify

log = logging.getLogger(__name__)

MAX_WAITING = 8
LOG_TAIL_CHARS = 100_000

Answer = tuple[dict[str, Any], bytes]


class RecentLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=200)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record)[:2000])


class Requests:
    ACTIONS = ("infer", "logs")

    def __init__(
        self, layout: Layout, credentials: Credentials, uplink: Uplink, inference: LocalInference, outbox: Outbox
    ) -> None:
        self.recent_log = RecentLog()
        self._layout, self._credentials, self._uplink = layout, credentials, uplink
        self._inference, self._outbox = inference, outbox
        self._seen: deque[str] = deque(maxlen=4096)
        self._waiting: queue.Queue[tuple[Request, bytes, float]] = queue.Queue(MAX_WAITING)
        threading.Thread(target=self._work, name="requests", daemon=True).start()

    def receive(self, payload: bytes) -> None:
        identity = self._credentials.identity()
        request, attachment = verify(identity.trusted_keys, Request, payload)
        if (request.device, request.session) != (identity.device, self._uplink.session) or request.id in self._seen:
            raise BadMessage("A request was replayed, or meant for another device or connection.")
        self._seen.append(request.id)
        try:
            self._waiting.put_nowait((request, attachment, time.monotonic() + request.expires_in_s))
        except queue.Full:
            self._reply(request, cause="The device has too many requests.", remedy="Try again.")

    def _work(self) -> None:
        actions: dict[str, Callable[[Request, bytes], Answer]] = {"infer": self._infer, "logs": self._logs}
        while True:
            request, attachment, deadline = self._waiting.get()
            if time.monotonic() > deadline:
                continue
            try:
                body, data = actions[request.action](request, attachment)
                self._reply(request, data, body=body)
            except JetfleetError as error:
                self._reply(request, cause=error.cause, remedy=error.remedy)
            except InferenceError as error:
                self._reply(request, cause=str(error))
            except Exception as error:
                log.exception("A request failed")
                self._reply(request, cause=f"The agent failed: {error!r}.", remedy="See its logs.")

    def _reply(self, request: Request, data: bytes = b"", **fields: Any) -> None:
        self._uplink.send(Reply(id=request.id, **fields), data, request.shard)

    def _infer(self, request: Request, content: bytes) -> Answer:
        record, outputs = self._inference.ask(request.model or "", content, request.with_tensors)
        self._outbox.append("result", record)
        return record, tensors.pack(outputs) if request.with_tensors else b""

    def _logs(self, request: Request, _: bytes) -> Answer:
        if request.model:
            paths = [self._layout.build_log(request.model)]
        else:
            paths = sorted(self._layout.logs.glob("*.log"), key=lambda path: -path.stat().st_mtime)
        files = {f"build of {path.stem}": path for path in paths[:6]}
        logs = {}
        if not request.model:
            logs["agent"] = "\n".join(self.recent_log.lines)[-LOG_TAIL_CHARS:]
            files["serving process"] = self._layout.serving_log
        for title, path in files.items():
            with suppress(FileNotFoundError):
                logs[title] = path.read_text(errors="replace")[-LOG_TAIL_CHARS:]
        return {title: text for title, text in logs.items() if text}, b""
