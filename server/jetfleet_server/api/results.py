"""Routes about results, and what makes devices send them."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import ApiAction, Server
from jetfleet_server.models.storage import find_version
from jetfleet_server.results import service, views
from jetfleet_server.results.jobs import list_jobs
from jetfleet_server.results.rules.settings import JOB, REPORTING, Key
from jetfleet_server.results.thresholds import list_thresholds
from jetfleet_server.schemas.results import (
    NEXT_AFTER_HEADER,
    JobRequest,
    JobView,
    RecordFilter,
    RecordView,
    ReportingRequest,
)
from jetfleet_server.schemas.settings import SettingView, ThresholdOutcome, ThresholdRequest

router = APIRouter()


@router.get("/results")
def list_results(server: Server, wanted: Annotated[RecordFilter, Query()], response: Response) -> list[RecordView]:
    """List the latest results that match.

    To follow them, give the header Jetfleet-Next-After as the next request's `after`. That cursor stays good across
    restarts and restores, and no result is skipped or repeated. The last result's id works too, but then the
    records that did not match are searched again.
    """
    found, searched_up_to = views.list_results(server.database, wanted)
    response.headers[NEXT_AFTER_HEADER] = str(searched_up_to)
    return found


@router.get("/duties")
def list_duties(server: Server) -> list[JobView]:
    """List the jobs, and then the models whose single results are sent."""
    with server.database.read() as session:
        return list_jobs(session)


@router.post("/jobs")
def put_job(request: JobRequest, action: ApiAction) -> JobView:
    """Have the selected devices run a model on a schedule. Where jobs of one name overlap, the newest wins."""
    return service.put_job(action, request.job, request)


@router.delete("/jobs/{name}", status_code=204)
def remove_job(name: Name, action: ApiAction, select: Annotated[list[str] | None, Query()] = None) -> None:
    """Stop a job everywhere, or on the devices that `select` matches. Its results stay."""
    service.turn_off(action, Key(JOB, name), select or ())


@router.post("/reporting")
def put_reporting(request: ReportingRequest, action: ApiAction) -> JobView:
    """Have devices send single results of their applications' requests. Where selectors overlap, the newest wins."""
    return service.put_job(action, request.reporting, request)


@router.delete("/reporting/{model}", status_code=204)
def remove_reporting(model: Name, action: ApiAction, select: Annotated[list[str] | None, Query()] = None) -> None:
    """Have devices send only summaries of this model again: all of them, or those that `select` matches."""
    service.turn_off(action, Key(REPORTING, model), select or ())


@router.get("/thresholds/{model}")
def show_thresholds(model: Name, server: Server) -> list[SettingView]:
    """List the thresholds that are set for a model, oldest first."""
    with server.database.read() as session:
        return list_thresholds(session, find_version(session, model).name)


@router.post("/thresholds/{model}")
def set_thresholds(model: Name, request: ThresholdRequest, action: ApiAction) -> ThresholdOutcome:
    """Set or clear a model's thresholds on the selected devices, now and later, whichever version they serve."""
    return service.set_thresholds(action, model, request)
