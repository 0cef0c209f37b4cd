"""Letting go of versions that nothing uses. Their rows stay, so that history reads true and numbers are not reused."""

from functools import cache

from sqlmodel import Session, col, delete, select

from jetfleet_server.fleet.assignments import Assignments, standing_of
from jetfleet_server.fleet.devices import all_reports
from jetfleet_server.fleet.patches import forget_patches
from jetfleet_server.fleet.registry import find_version, list_versions
from jetfleet_server.fleet.settling import standing_rollouts
from jetfleet_server.rules.standing import is_covered
from jetfleet_server.schemas import PruneRequest, PruneView
from jetfleet_server.store.tables import Assignment, ModelFile, ModelVersion, Rollout, Target
from jetfleet_server.store.transfer_tables import Patch


def prune(session: Session, request: PruneRequest) -> tuple[PruneView, set[str]]:
    """And the files that are then no version's, to be deleted once this is committed."""
    versions = list_versions(session, request.model and find_version(session, request.model).name)
    used, serving = (
        _in_use(session),
        {(name, s.digest) for r in all_reports(session).values() for name, s in r.models.items()},
    )
    unused = [
        version
        for version in versions
        if sum(other.name == version.name and other.version > version.version for other in versions) >= request.keep
        and version.id not in used
        and (version.name, version.digest) not in serving
    ]
    numbers = [version.id for version in unused]
    kept = set(session.exec(select(ModelFile.sha256).where(col(ModelFile.version_id).not_in(numbers))))
    freed = {
        file.sha256: file.size for version in unused for file in version.manifest().files if file.sha256 not in kept
    }
    view = PruneView(versions=[f"{version.name}:{version.version}" for version in unused], bytes=sum(freed.values()))
    if request.dry_run:
        return view, set()
    for version in unused:
        version.pruned = True
    for rollout in session.exec(select(Rollout).where(col(Rollout.version_id).in_(numbers))):
        rollout.standing = False
    session.exec(delete(ModelFile).where(col(ModelFile.version_id).in_(numbers)))
    return view, set(freed) | forget_patches(session, col(Patch.target).in_(freed) | col(Patch.source).in_(freed))


def _in_use(session: Session) -> set[int | None]:
    """Assigned, last good, on the way to a device, or what a new device would get."""
    owns = (col(Target.rollout_id) == Assignment.rollout_id) & (col(Target.device_id) == Assignment.device_id)
    used: set[int | None] = set()
    of_model = cache(lambda name: Assignments(session, name))
    for assignment, target in session.exec(select(Assignment, Target).join(Target, owns)).all():
        good = of_model(assignment.model).last_good(target)
        used |= {assignment.version_id, target.previous_version_id, good.previous_version_id}
    used.update(
        session.exec(
            select(ModelVersion.id).join(Rollout).join(Target, col(Target.rollout_id) == Rollout.id).where(Target.open)
        )
    )
    for rollouts in standing_rollouts(session).values():
        standing = list(map(standing_of, rollouts))
        used.update(r.version_id for r, rule in zip(rollouts, standing, strict=True) if not is_covered(rule, standing))
    return used
