"""Routes about a restored server."""

from typing import Literal

from fastapi import APIRouter

from jetfleet_server.admin import service
from jetfleet_server.admin.recovery import recovery_view
from jetfleet_server.api.context import ApiAction, Server
from jetfleet_server.schemas.admin import RecoveryRequest, RecoveryView

router = APIRouter()


@router.get("/recovery")
def show_recovery(server: Server) -> RecoveryView:
    """Show where devices are ahead of a restored server."""
    with server.database.read() as session:
        return recovery_view(session)


@router.post("/recovery/{decision}")
def resolve(decision: Literal["adopt", "override"], request: RecoveryRequest, action: ApiAction) -> RecoveryView:
    """End the hold. `adopt` believes the devices, and `override` the backup. This needs the admin role."""
    return service.resolve_recovery(action, request.select, decision == "adopt")
