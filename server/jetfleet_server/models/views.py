"""Model versions as operators see them."""

from collections.abc import Mapping, Set

from sqlmodel import Session

from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import SERVING
from jetfleet_server.devices.storage import all_reports, offline_ids
from jetfleet_server.intake.forecast import forecasts, forecasts_by_jetpack
from jetfleet_server.models.scores import accuracy_view
from jetfleet_server.models.storage import find_version, list_versions
from jetfleet_server.schemas.models import CheckView, VersionView
from jetfleet_server.store.tables.models import ModelVersion


def version_views(session: Session, name: str | None = None) -> list[VersionView]:
    """List every version, or those of one model, which must exist."""
    reports, offline = all_reports(session), offline_ids(session)
    versions = list_versions(session, name and find_version(session, name).name)
    return [version_view(session, version, reports, offline) for version in versions]


def check_view(version: ModelVersion, reports: Mapping[str, Report]) -> CheckView:
    manifest, survey = version.manifest(), version.survey()
    fleet = forecasts(manifest, survey, {device: r.platform for device, r in reports.items() if r.platform})
    return CheckView(model=manifest.reference, fleet=fleet, jetpacks=forecasts_by_jetpack(manifest, survey))


def version_view(
    session: Session, version: ModelVersion, reports: Mapping[str, Report], offline: Set[str]
) -> VersionView:
    manifest = version.manifest()
    statuses = ((device, report.models.get(version.name)) for device, report in reports.items())
    serving = {d: s for d, s in statuses if s and s.state == SERVING and s.digest == version.digest}
    return VersionView(
        name=version.name,
        version=version.version,
        digest=version.digest,
        precision=manifest.recipe.precision,
        size=sum(file.size for file in manifest.original.files),
        created_at=version.created_at,
        note=version.note,
        warnings=version.warnings,
        manifest=manifest,
        devices=serving,
        offline=sorted(serving.keys() & offline),
        accuracy=accuracy_view(session, version),
    )
