"""Routes about results, and what makes devices send them."""

from typing import Annotated

from fastapi import APIRouter, Query

from jetfleet_protocol.names import Name
from jetfleet_server.api.context import Server
from jetfleet_server.fleet import devices, duties, registry
from jetfleet_server.fleet.clerk import RECORDS
from jetfleet_server.fleet.records import list_records
from jetfleet_server.schemas import DutyView, JobRequest, RecordFilter, RecordView, ReportingRequest

router = APIRouter()


@router.get("/results")
def list_results(server: Server, wanted: Annotated[RecordFilter, Query()]) -> list[RecordView]:
    """The latest that match. To follow them, give the last one's id as `after`."""
    settled = server.database.settled_up_to(RECORDS.c.id)
    with server.database.read() as session:
        if wanted.device:
            devices.get_device(session, wanted.device, even_revoked=True)
        if wanted.model:
            registry.find_version(session, wanted.model)
        return list_records(session, "result", wanted, settled)


@router.get("/duties")
def list_duties(server: Server) -> list[DutyView]:
    """Jobs, then the models whose single results are sent."""
    with server.database.read() as session:
        return duties.list_duties(session)


@router.post("/jobs")
def put_job(request: JobRequest, server: Server) -> DutyView:
    """Have the selected devices run a model on a schedule. It replaces a job of that name."""
    with server.database.write() as session:
        view = duties.put_duty(session, request.job, request.select)
    server.controller.wake()
    return view


@router.delete("/jobs/{name}", status_code=204)
def remove_job(name: Name, server: Server) -> None:
    """Stop it everywhere. Its results stay."""
    with server.database.write() as session:
        duties.remove_duty(session, duties.JOB, name)
    server.controller.wake()


@router.post("/reporting")
def put_reporting(request: ReportingRequest, server: Server) -> DutyView:
    """Have devices send single results of their applications' requests. It replaces the model's last setting."""
    with server.database.write() as session:
        view = duties.put_duty(session, request.reporting, request.select)
    server.controller.wake()
    return view


@router.delete("/reporting/{model}", status_code=204)
def remove_reporting(model: Name, server: Server) -> None:
    """Devices go back to sending only summaries for this model."""
    with server.database.write() as session:
        duties.remove_duty(session, duties.REPORTING, model)
    server.controller.wake()
