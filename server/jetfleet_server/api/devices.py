"""Routes about devices and what they send."""

import base64
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import BINARY_BODY, Caller, Operator, Server
from jetfleet_server.fleet import devices, overrides, revocation
from jetfleet_server.fleet.operators import require_role
from jetfleet_server.rules.platforms import by_platform
from jetfleet_server.schemas import DeviceDetail, DeviceView, LabelChange, PinRequest, PinView, PlatformView
from jetfleet_server.store.tables import Device

DELIVERY_S = 0.2  # for the broker to pass a message on

router, in_emergencies = APIRouter(), APIRouter()


def _device(device_id: str, server: Server) -> Device:
    with server.database.read() as session:
        return devices.get_device(session, device_id)


NamedDevice = Annotated[Device, Depends(_device)]
Timeout = Annotated[float, Query(gt=0, le=3600)]


@router.get("/devices")
def list_devices(
    server: Server,
    select: Annotated[list[str] | None, Query()] = None,
    after: Name | None = None,
    limit: Annotated[int | None, Query(ge=1, le=10_000)] = None,
) -> list[DeviceView]:
    """In order of id. For the next page, give the last one's id as `after`."""
    with server.database.read() as session:
        return [devices.device_view(device) for device in devices.page_of_devices(session, select, after, limit)]


@router.get("/devices/{device_id}")
def show_device(device: NamedDevice, server: Server) -> DeviceDetail:
    """Its platform, health, models and recent events."""
    with server.database.read() as session:
        return devices.device_detail(session, device)


@in_emergencies.post("/devices/{device_id}/revocation", status_code=204)
def revoke_device(device_id: str, server: Server) -> None:
    """For good: its certificate is refused, its connection is ended, and its id is not used again."""
    with server.database.write() as session:
        was_online = (device := devices.get_device(session, device_id, even_revoked=True)).online
        if not device.revoked_at:
            revocation.revoke_device(session, device)
    if was_online:  # in a fleet of one, no other device could hand the list back
        with server.database.read() as session:
            server.controller.revocations.send_now(session, device)
        time.sleep(DELIVERY_S)
    server.bouncer.update()
    server.bouncer.evict(device.id)
    server.controller.wake()


@router.patch("/devices/{device_id}/labels")
def label_device(device_id: str, change: LabelChange, server: Server) -> DeviceView:
    """Null removes a label. Those that are not named stay."""
    with server.database.write() as session:
        device = devices.get_device(session, device_id)
        devices.change_labels(device, change.labels)
    server.controller.wake()
    return devices.device_view(device)


@router.post("/devices/{device_id}/pins")
def pin_device(device_id: str, request: PinRequest, server: Server, who: Operator) -> PinView:
    """Keep rollouts, rollbacks and undeploying off it. `model` is NAME as it is now, NAME:VERSION, or empty for all."""
    with server.database.write() as session:
        rollout = overrides.pin(session, server.files, devices.get_device(session, device_id), request, who)
    server.controller.wake()
    return PinView(rollout=rollout)


@router.delete("/devices/{device_id}/pins", status_code=204)
def unpin_device(device_id: str, server: Server, model: str = "") -> None:
    """Let it have the fleet's current version of `model` again, or of all models."""
    with server.database.write() as session:
        overrides.unpin(session, devices.get_device(session, device_id), model)
    server.controller.wake()


@router.get("/devices/{device_id}/logs")
async def device_logs(
    device: NamedDevice, server: Server, token: Caller, model: Name | None = None, timeout: Timeout = 60
) -> dict[str, str]:
    """Ask it for the logs of its agent, builds and serving process. Needs the operator role."""
    require_role(token, "operator")  # it costs the device's bandwidth
    reply, _ = await server.questions.ask(device, "logs", model, timeout)
    return {title: str(text) for title, text in reply.body.items()}


@router.post("/devices/{device_id}/models/{model}/infer", openapi_extra=BINARY_BODY)
async def infer(
    device: NamedDevice, model: Name, request: Request, server: Server, tensors: bool = False, timeout: Timeout = 60
) -> dict[str, Any]:
    """The body is an image, .npy or .npz. With `tensors`, `npz` in the answer holds the outputs in base64."""
    reply, outputs = await server.questions.ask(device, "infer", model, timeout, await request.body(), tensors)
    return reply.body | {"device": device.id} | ({"npz": base64.b64encode(outputs).decode()} if tensors else {})


@router.get("/platforms")
def list_platforms(server: Server) -> list[PlatformView]:
    """Each hardware and JetPack combination, and how every model fares on it."""
    with server.database.read() as session:
        return by_platform(devices.all_reports(session), devices.undone_failures(session))
