"""Routes about a restored server."""

from typing import Literal

from fastapi import APIRouter

from jetfleet_server.access_schemas import RecoveryRequest, RecoveryView
from jetfleet_server.api.context import Operator, Server
from jetfleet_server.fleet import recovery

router, for_admins = APIRouter(), APIRouter()


@router.get("/recovery")
def show_recovery(server: Server) -> RecoveryView:
    """Where devices are ahead of a restored server."""
    with server.database.read() as session:
        return recovery.recovery_view(session)


@for_admins.post("/recovery/{decision}")
def resolve(
    decision: Literal["adopt", "override"], request: RecoveryRequest, server: Server, who: Operator
) -> RecoveryView:
    """`adopt` believes the devices, and `override` the backup. For admins."""
    with server.database.write() as session:
        settled = recovery.resolve(session, request.select, decision == "adopt", who)
        view = recovery.recovery_view(session).model_copy(update={"settled": settled})
    server.controller.wake()
    return view
