"""Request and reply with one device, for remote inference and logs."""

import asyncio
import secrets
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from jetfleet_protocol.encoding import decode
from jetfleet_protocol.errors import BadMessage, JetfleetError
from jetfleet_protocol.messages import Reply, Request
from jetfleet_protocol.signing import sign
from jetfleet_server.core.errors import Unreachable
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.tables.devices import Device


class DeviceRequests:
    def __init__(self, gateway: Gateway, authority: Authority) -> None:
        self._gateway, self._authority = gateway, authority
        self._open: dict[tuple[str, str], Future[tuple[Reply, bytes]]] = {}
        gateway.routes[Reply.kind] = self._take

    async def ask(
        self,
        device: Device,
        action: str,
        model: str | None,
        timeout_s: float,
        data: bytes = b"",
        with_tensors: bool = False,
    ) -> tuple[Reply, bytes]:
        report = device.report()
        if device.session is None or report is None:
            seen = (
                f"it was last seen on {device.last_seen:%Y-%m-%d at %H:%M} UTC"
                if device.last_seen
                else "it never connected"
            )
            raise Unreachable(
                f"{device.id} is offline; {seen}.", "Try again when `jetfleet device list` shows it online."
            )
        if action not in report.capabilities:
            raise JetfleetError(f"The agent on {device.id} cannot answer {action} requests.", "Upgrade it.")
        request = Request(
            device=device.id,
            session=device.session,
            id=secrets.token_hex(12),
            action=action,
            model=model,
            with_tensors=with_tensors,
            expires_in_s=timeout_s,
            shard=self._gateway.shards[0],
        )
        answer = self._open[device.id, request.id] = Future()
        try:
            if not self._gateway.send_encoded(
                device.id, request.kind, sign(self._authority.key_for(device.trusted_keys), request, data)
            ):
                raise Unreachable("The server's link to its broker is down or full.", "Try again.")
            reply, attachment = await asyncio.wait_for(asyncio.wrap_future(answer), timeout_s)
        except asyncio.TimeoutError:
            raise Unreachable(
                f"{device.id} did not answer within {timeout_s:g} s.", "Try a longer --timeout."
            ) from None
        finally:
            del self._open[device.id, request.id]
        if reply.cause:
            raise JetfleetError(reply.cause, reply.remedy)
        return reply, attachment

    def _take(self, device: str, _: str, payload: bytes) -> bool:
        with suppress(BadMessage, KeyError, InvalidStateError):  # malformed, late or repeated
            if any(asked == device for asked, _id in list(self._open)):
                reply, attachment = decode(Reply, payload)
                self._open[device, reply.id].set_result((reply, attachment))
                return True
        return False
