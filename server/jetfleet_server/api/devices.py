"""Routes about devices and enrolment tokens."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import BINARY_BODY, ApiAction, Server
from jetfleet_server.devices import service, views
from jetfleet_server.devices.history import device_changes
from jetfleet_server.devices.storage import get_device, page_of_devices
from jetfleet_server.results.views import whole_device
from jetfleet_server.schemas.common import Period
from jetfleet_server.schemas.devices import (
    ChangeView,
    DeviceDetail,
    DeviceView,
    GrantView,
    LabelChange,
    LabelsRequest,
    PlatformView,
    RevocationRequest,
    TokenRequest,
    TokenView,
)

router = APIRouter()
Timeout = Annotated[float, Query(gt=0, le=3600)]


@router.post("/enrolment-tokens")
def create_token(request: TokenRequest, action: ApiAction) -> TokenView:
    """Make a token for `jetfleet-agent enroll`. Only this answer holds it."""
    return service.create_token(action, request)


@router.get("/enrolment-tokens")
def list_tokens(server: Server) -> list[GrantView]:
    """List the enrolment tokens that can still be used."""
    with server.database.read() as session:
        return views.list_grants(session)


@router.delete("/enrolment-tokens/{token_id}", status_code=204)
def revoke_token(token_id: Annotated[str, Path(max_length=64)], action: ApiAction) -> None:
    """End an enrolment token. Devices that have used it stay."""
    service.revoke_token(action, token_id)


@router.get("/devices")
def list_devices(
    server: Server,
    select: Annotated[list[str] | None, Query()] = None,
    after: Name | None = None,
    limit: Annotated[int | None, Query(ge=1, le=10_000)] = None,
) -> list[DeviceView]:
    """List devices in order of id. For the next page, give the last one's id as `after`."""
    with server.database.read() as session:
        return [views.device_view(device) for device in page_of_devices(session, select, after, limit)]


@router.get("/devices/{device_id}")
def show_device(device_id: str, server: Server) -> DeviceDetail:
    """Show a device's platform, health, models and recent events."""
    with server.database.read() as session:
        return whole_device(session, get_device(session, device_id))


@router.get("/devices/{device_id}/changes")
def list_changes(device_id: str, period: Annotated[Period, Query()], server: Server) -> list[ChangeView]:
    """List the versions, software and settings that a device has had, and who caused each. It may be revoked."""
    with server.database.read() as session:
        return device_changes(session, get_device(session, device_id, even_revoked=True).id, period)


@router.post("/devices/{device_id}/revocation", status_code=204)
def revoke_device(device_id: str, server: Server, action: ApiAction) -> None:
    """Revoke a device for good. Its certificate is refused, its connection is ended, and its id is not used again."""
    service.revoke_devices(action, server.revocations, server.disconnects, [device_id])


@router.post("/device-revocations", status_code=204)
def revoke_devices(request: RevocationRequest, server: Server, action: ApiAction) -> None:
    """Revoke several devices, or none if one is unknown. They are named, so that a selector cannot catch more."""
    service.revoke_devices(action, server.revocations, server.disconnects, request.devices)


@router.patch("/device-labels")
def label_devices(request: LabelsRequest, action: ApiAction) -> list[DeviceView]:
    """Set or remove labels on every selected device."""
    return service.label_devices(action, request)


@router.patch("/devices/{device_id}/labels")
def label_device(device_id: str, change: LabelChange, action: ApiAction) -> DeviceView:
    """Set a device's labels. Null removes a label, and those that are not named stay."""
    return service.label_device(action, device_id, change.labels)


@router.get("/devices/{device_id}/logs")
async def device_logs(
    device_id: str, server: Server, action: ApiAction, model: Name | None = None, timeout: Timeout = 60
) -> dict[str, str]:
    """Ask a device for the logs of its agent, builds and serving process. This needs the operator role."""
    return await service.device_logs(action, server.requests, device_id, model, timeout)


@router.post("/devices/{device_id}/models/{model}/infer", openapi_extra=BINARY_BODY)
async def infer(
    device_id: str,
    model: Name,
    request: Request,
    server: Server,
    action: ApiAction,
    tensors: bool = False,
    timeout: Timeout = 60,
) -> dict[str, Any]:
    """Run an image, .npy or .npz on a device. With `tensors`, `npz` in the answer holds the outputs in base64."""
    return await service.infer(action, server.requests, device_id, model, await request.body(), timeout, tensors)


@router.get("/platforms")
def list_platforms(server: Server) -> list[PlatformView]:
    """List each hardware and JetPack combination, and how every model fares on it."""
    with server.database.read() as session:
        return views.platform_views(session)
