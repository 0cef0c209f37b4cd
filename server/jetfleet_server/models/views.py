"""Model versions as operators see them."""

from collections.abc import Mapping

from sqlmodel import Session

from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import SERVING
from jetfleet_server.devices.storage import all_reports
from jetfleet_server.intake.forecast import forecasts, forecasts_by_jetpack
from jetfleet_server.models.storage import find_version, list_versions
from jetfleet_server.schemas.models import CheckView, VersionView
from jetfleet_server.store.tables.models import ModelVersion


def version_views(session: Session, name: str | None = None) -> list[VersionView]:
    """List every version, or those of one model, which must exist."""
    reports = all_reports(session)
    return [version_view(row, reports) for row in list_versions(session, name and find_version(session, name).name)]


def check_view(version: ModelVersion, reports: Mapping[str, Report]) -> CheckView:
    manifest, survey = version.manifest(), version.survey()
    fleet = forecasts(manifest, survey, {device: r.platform for device, r in reports.items() if r.platform})
    return CheckView(model=manifest.reference, fleet=fleet, jetpacks=forecasts_by_jetpack(manifest, survey))


def version_view(version: ModelVersion, reports: Mapping[str, Report]) -> VersionView:
    manifest = version.manifest()
    statuses = ((device, report.models.get(version.name)) for device, report in reports.items())
    return VersionView(
        name=version.name,
        version=version.version,
        digest=version.digest,
        precision=manifest.recipe.precision,
        size=sum(file.size for file in manifest.original.files),
        created_at=version.created_at,
        warnings=version.warnings,
        manifest=manifest,
        devices={
            d: status
            for d, status in statuses
            if status and status.state == SERVING and status.digest == version.digest
        },
    )
