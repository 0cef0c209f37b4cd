"""Routes about actions and upgrades of the agent."""

from fastapi import APIRouter

from jetfleet_server.api.context import ApiAction, Server
from jetfleet_server.rollouts import service
from jetfleet_server.rollouts.releases import release_views
from jetfleet_server.schemas.operations import ActionRequest, ReleaseRequest, ReleaseView, UpgradeRequest
from jetfleet_server.schemas.rollouts import PlanView, RolloutView

router = APIRouter()


@router.post("/actions")
def start_action(request: ActionRequest, action: ApiAction) -> RolloutView:
    """Start a rollout that runs one of the devices' own actions. Each request runs it once more."""
    return service.start_operation(action, request)


@router.post("/action-plans")
def plan_action(request: ActionRequest, action: ApiAction) -> PlanView:
    """Say which devices would run an action, and in which waves. Nothing changes."""
    return service.plan_operation(action, request)


@router.post("/agent-releases")
def push_release(request: ReleaseRequest, action: ApiAction) -> ReleaseView:
    """Make a release of the agent from an uploaded wheel or bundle. It needs an admin."""
    return service.push_release(action, request)


@router.get("/agent-releases")
def list_releases(server: Server) -> list[ReleaseView]:
    """List the agent's releases, the oldest version first."""
    with server.database.read() as session:
        return release_views(session)


@router.post("/upgrades")
def start_upgrade(request: UpgradeRequest, action: ApiAction) -> RolloutView:
    """Start a rollout of a release of the agent. It needs an admin."""
    return service.start_operation(action, request)


@router.post("/upgrade-plans")
def plan_upgrade(request: UpgradeRequest, action: ApiAction) -> PlanView:
    """Say which devices would be upgraded, and in which waves. Nothing changes."""
    return service.plan_operation(action, request)
