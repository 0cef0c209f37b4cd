"""Operator actions on devices and enrolment tokens."""

import base64
import time
from collections.abc import Mapping
from typing import Any

from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool

from jetfleet_protocol.enrolment import EnrolmentToken
from jetfleet_server.auth.actions import Action
from jetfleet_server.devices import enrolment, revocation
from jetfleet_server.devices.disconnects import Disconnects
from jetfleet_server.devices.requests import DeviceRequests
from jetfleet_server.devices.revocation_list import RevocationSender
from jetfleet_server.devices.storage import checked_labels, get_device
from jetfleet_server.devices.views import device_view
from jetfleet_server.schemas.devices import DeviceView, TokenRequest, TokenView
from jetfleet_server.store.tables.devices import Device

DELIVERY_S = 0.2  # for the broker to pass a message on


def create_token(action: Action, request: TokenRequest) -> TokenView:
    with action.transaction() as session:
        secret, grant = enrolment.create_grant(session, request)
    token = EnrolmentToken(
        url=action.server.config.url, ca_fingerprint=action.server.authority.fingerprint, secret=secret
    )
    return TokenView(token=token.to_text(), id=grant.id, uses=grant.uses_left, expires_at=grant.expires_at)


def revoke_token(action: Action, token_id: str) -> None:
    with action.transaction() as session:
        enrolment.revoke_grant(session, token_id)


def label_device(action: Action, device_id: str, changes: Mapping[str, str | None]) -> DeviceView:
    """Set the labels that have a value, and remove those whose value is None."""
    with action.transaction() as session:
        device = get_device(session, device_id)
        labels = {key: value for key, value in {**device.labels, **changes}.items() if value}
        device.labels = checked_labels(labels, before=device.labels)
        device.unsettled = True
    return device_view(device)


def revoke_device(action: Action, revocations: RevocationSender, disconnects: Disconnects, device_id: str) -> None:
    """Revoke and disconnect a device. This cannot wait, so it also works during the hold after a restore."""
    with action.audited(while_held=True):
        with action.server.database.write() as session:
            was_online = (device := get_device(session, device_id, even_revoked=True)).online
            if not device.revoked_at:
                revocation.revoke_device(session, device)
        if was_online:  # in a fleet of one, no other device could hand the list back
            with action.server.database.read() as session:
                revocations.send_now(session, device)
            time.sleep(DELIVERY_S)
        disconnects.update()
        disconnects.evict(device.id)
    action.server.wake_controller()


async def device_logs(
    action: Action, requests: DeviceRequests, device_id: str, model: str | None, timeout_s: float
) -> dict[str, str]:
    action.require("operator")  # it costs the device's bandwidth
    reply, _ = await requests.ask(await run_in_threadpool(_device, action, device_id), "logs", model, timeout_s)
    return {title: str(text) for title, text in reply.body.items()}


async def infer(
    action: Action,
    requests: DeviceRequests,
    device_id: str,
    model: str,
    content: bytes,
    timeout_s: float,
    with_tensors: bool,
) -> dict[str, Any]:
    async with contextmanager_in_threadpool(action.audited()):
        device = await run_in_threadpool(_device, action, device_id)
        reply, outputs = await requests.ask(device, "infer", model, timeout_s, content, with_tensors)
    return reply.body | {"device": device.id} | ({"npz": base64.b64encode(outputs).decode()} if with_tensors else {})


def _device(action: Action, device_id: str) -> Device:
    with action.server.database.read() as session:
        return get_device(session, device_id)
