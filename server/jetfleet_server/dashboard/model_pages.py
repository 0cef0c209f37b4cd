"""The models, one model and one version."""

from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Request, Response
from sqlmodel import Session

from jetfleet_protocol.quality import gated
from jetfleet_server.api.context import Server, Services
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.devices.storage import report_of_each_platform
from jetfleet_server.devices.views import model_totals
from jetfleet_server.health.model_use import model_use
from jetfleet_server.health.views import firing_alerts
from jetfleet_server.models.storage import find_version, list_versions
from jetfleet_server.models.views import check_view, version_view
from jetfleet_server.results.thresholds import list_thresholds
from jetfleet_server.schemas.accuracy import AccuracyView
from jetfleet_server.schemas.models import VersionView

router = APIRouter()

SCENE_ALERTS = ("drift", "camera_black", "camera_frozen")
SHOWN_CLASSES = 200


@router.get("/models")
def models_page(request: Request, server: Server) -> Response:
    versions = defaultdict(list)
    with server.database.read() as session:
        for view in _versions(session, None):
            versions[view.name].append(view)
    return page(request, "models", versions=versions, serving=model_totals(server.database).serving)


@router.get("/models/{name}")
def model_page(request: Request, server: Server, name: str) -> Response:
    with server.database.read() as session:
        name = find_version(session, name).name
        lists = {"versions": _versions(session, name), "thresholds": list_thresholds(session, name)}
    return page(request, "model", name=name, **lists, **_in_service(server, name, None))


@router.get("/models/{name}/{number}")
def version_page(request: Request, server: Server, name: str, number: str) -> Response:
    with server.database.read() as session:
        row = find_version(session, f"{name}:{number}")
        earlier = [other for other in list_versions(session, row.name) if other.version < row.version][-1:]
        version, *before = (version_view(session, each, {}, set()) for each in (row, *earlier))
        check = check_view(row, report_of_each_platform(session))
    values = _in_service(server, version.name, version.version)
    values["labels"] = server.files.labels(version.manifest) if row.has_files else []
    values["scores"] = _scores(version.accuracy, before[0].accuracy if before else None)
    return page(request, "version", version=version, before=next(iter(before), None), check=check, **values)


def _versions(session: Session, name: str | None) -> list[VersionView]:
    rows = sorted(list_versions(session, name), key=lambda row: (row.name, -row.version))
    return [version_view(session, row, {}, set()) for row in rows]


def _in_service(server: Services, name: str, version: int | None) -> dict[str, Any]:
    with server.database.read() as session:
        reports, alerts = report_of_each_platform(session).values(), firing_alerts(session, kinds=SCENE_ALERTS)
    totals = model_totals(server.database)
    builds = [(place, m) for place, own in totals.platforms for m in reversed(own) if m.name == name]
    return {
        "use": model_use(server.database, name, version),
        "platforms": {report.platform.fingerprint: report.platform for report in reports if report.platform},
        "builds": [(place, model) for place, model in builds if version in (None, model.version)],
        "serving": totals.serving,
        "drift": [alert for alert in alerts if alert.subject == name],
    }


def _scores(new: AccuracyView | None, old: AccuracyView | None) -> list[tuple[str, float | None, float]]:
    """List the figures in all and then by class, each with the version before. The class that fell most comes first."""
    if not (new and new.figures):
        return []
    by, before = list(gated(new.figures))[-1], old or new.model_copy(update={"figures": {}, "classes": {}})
    classes = [(name, before.classes.get(name, {}).get(by), own.get(by, 0)) for name, own in new.classes.items()]
    classes.sort(key=lambda row: (row[2] - (row[1] or 0), row[0]))
    overall = [(f"{name}, all classes", before.figures.get(name), value) for name, value in new.figures.items()]
    return overall + [(f"{by} of {name}", then, now) for name, then, now in classes[:SHOWN_CLASSES]]
