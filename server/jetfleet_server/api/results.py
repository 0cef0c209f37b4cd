"""Routes about results, and what makes devices send them."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import ApiAction, Server
from jetfleet_server.results import service, views
from jetfleet_server.results.jobs import list_jobs
from jetfleet_server.schemas.results import (
    NEXT_AFTER_HEADER,
    JobRequest,
    JobView,
    RecordFilter,
    RecordView,
    ReportingRequest,
)

router = APIRouter()


@router.get("/results")
def list_results(server: Server, wanted: Annotated[RecordFilter, Query()], response: Response) -> list[RecordView]:
    """List the latest results that match.

    To follow them, give the header Jetfleet-Next-After as the next request's `after`. The last result's id works
    too, but then the records that did not match are searched again.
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
    """Have the selected devices run a model on a schedule. It replaces a job of that name."""
    return service.put_job(action, request.job, request.select)


@router.delete("/jobs/{name}", status_code=204)
def remove_job(name: Name, action: ApiAction) -> None:
    """Stop a job everywhere. Its results stay."""
    service.remove_job(action, name)


@router.post("/reporting")
def put_reporting(request: ReportingRequest, action: ApiAction) -> JobView:
    """Have devices send single results of their applications' requests. It replaces the model's last setting."""
    return service.put_reporting(action, request.reporting, request.select)


@router.delete("/reporting/{model}", status_code=204)
def remove_reporting(model: Name, action: ApiAction, select: Annotated[list[str] | None, Query()] = None) -> None:
    """Have devices send only summaries of this model again: all of them, or those that `select` matches now."""
    service.remove_reporting(action, model, select or ())
