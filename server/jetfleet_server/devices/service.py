"""Operator actions on devices and enrolment tokens."""

import base64
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from sqlmodel import Session

from jetfleet_protocol.enrolment import EnrolmentToken
from jetfleet_protocol.window import ZONE_LABEL
from jetfleet_protocol.wording import some
from jetfleet_server.auth.actions import Action, on
from jetfleet_server.core.errors import Conflict
from jetfleet_server.devices import enrolment, revocation
from jetfleet_server.devices.disconnects import Disconnects
from jetfleet_server.devices.history import record_labels
from jetfleet_server.devices.requests import DeviceRequests
from jetfleet_server.devices.revocation_list import RevocationSender
from jetfleet_server.devices.storage import checked_labels, get_device, select_devices
from jetfleet_server.devices.views import device_view
from jetfleet_server.schemas.devices import DeviceView, LabelsRequest, TokenRequest, TokenView
from jetfleet_server.store.tables.devices import Device

DELIVERY_S = 0.2  # for the broker to pass a message on


def create_token(action: Action, request: TokenRequest) -> TokenView:
    replacing = f" to replace {request.replaces}" * bool(request.replaces)
    with action.to(
        f"Make an enrolment token{replacing}", devices=filter(None, [request.replaces])
    ).transaction() as session:
        secret, grant = enrolment.create_grant(session, request)
    token = EnrolmentToken(
        url=action.server.config.url, ca_fingerprint=action.server.authority.fingerprint, secret=secret
    )
    return TokenView(token=token.to_text(), id=grant.id, uses=grant.uses_left, expires_at=grant.expires_at)


def revoke_token(action: Action, token_id: str) -> None:
    with action.to(f"Revoke the enrolment token {token_id}").transaction() as session:
        enrolment.revoke_grant(session, token_id)


def label_device(action: Action, device_id: str, changes: Mapping[str, str | None]) -> DeviceView:
    """Set the labels that have a value, and remove those whose value is None."""
    with action.to(f"Label {device_id} with {_described(changes)}", devices=[device_id]).transaction() as session:
        return _label(session, get_device(session, device_id), changes, action.who)


def label_devices(action: Action, request: LabelsRequest) -> list[DeviceView]:
    with action.to(f"Set the labels {_described(request.labels)} {on(request.select)}").transaction() as session:
        devices = select_devices(session, request.select)
        action.reaches(device.id for device in devices)
        return [_label(session, device, request.labels, action.who) for device in devices]


def _label(session: Session, device: Device, changes: Mapping[str, str | None], who: str) -> DeviceView:
    before = device.labels
    device.labels = checked_labels({key: value for key, value in {**before, **changes}.items() if value}, before)
    device.unsettled = True
    device.generation += before.get(ZONE_LABEL) != device.labels.get(ZONE_LABEL)
    record_labels(session, device.id, before, device.labels, who)
    return device_view(device)


def _described(changes: Mapping[str, str | None]) -> str:
    return " ".join(f"{key}={value}" if value else f"{key}-" for key, value in changes.items())


def revoke_devices(
    action: Action, revocations: RevocationSender, disconnects: Disconnects, names: Sequence[str]
) -> None:
    """Revoke and disconnect devices. This cannot wait, so it also works during the hold after a restore."""
    with action.to(f"Revoke {some(names)}", devices=names).audited(while_held=True):
        with action.server.database.write() as session:
            devices = [get_device(session, name, even_revoked=True) for name in names]
            online = [device for device in devices if device.online]
            for device in devices:
                if not device.revoked_at:
                    revocation.revoke_device(session, device, action.who)
        if online:  # they get the new list first, since after a restore they may be the only devices that hold it
            with action.server.database.read() as session:
                for device in online:
                    revocations.send_now(session, device)
            time.sleep(DELIVERY_S)
        disconnects.apply_revocations(names[1:])  # each takes seconds, and the broker's rules silence them meanwhile
        disconnects.evict(names[0])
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
    async with contextmanager_in_threadpool(action.to(f"Run {model} on {device_id}", [model], [device_id]).audited()):
        device = await run_in_threadpool(_device, action, device_id)
        reply, outputs = await requests.ask(device, "infer", model, timeout_s, content, with_tensors)
    return reply.body | {"device": device.id} | ({"npz": base64.b64encode(outputs).decode()} if with_tensors else {})


def _device(action: Action, device_id: str) -> Device:
    with action.server.database.read() as session:
        if (device := get_device(session, device_id, even_revoked=True)).revoked_at:
            raise Conflict(
                f"{device.id} is revoked, so the server cannot ask it anything.", "Its history is still here."
            )
        return device
