"""Delete the files of versions that nothing uses."""

from functools import cache

from sqlmodel import Session, col, delete, select

from jetfleet_server.devices.storage import all_reports
from jetfleet_server.models.scores import drop_scores, set_files
from jetfleet_server.models.storage import find_version, list_versions
from jetfleet_server.rollouts.assignments import Assignments, standing_of
from jetfleet_server.rollouts.late_joiners import standing_rollouts
from jetfleet_server.rollouts.rules.standing import is_covered
from jetfleet_server.schemas.rollout_state import UNDECIDED
from jetfleet_server.schemas.rollouts import PruneRequest, PruneView
from jetfleet_server.store.tables.models import ModelFile, TestSet
from jetfleet_server.store.tables.rollouts import Assignment, Rollout, Target
from jetfleet_server.store.tables.transfer import Patch
from jetfleet_server.transfer.patches import forget_patches


def prune(session: Session, request: PruneRequest) -> tuple[PruneView, set[str]]:
    """Mark unused versions as pruned, and forget the test sets that have been replaced.

    Also return the files that no version has any more, to delete after the commit.
    """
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
    sets = [each for each in session.exec(select(TestSet)) if not each.current and request.model in (None, each.model)]
    of_sets = {file.sha256: file for each in sets for file in (each.facts().file, each.facts().part)}
    kept = set(session.exec(select(ModelFile.sha256).where(col(ModelFile.version_id).not_in(numbers)))) - of_sets.keys()
    kept |= set_files(session, but=[each.id for each in sets]).keys()
    files = (*(file for version in unused for file in version.manifest().files), *of_sets.values())
    freed = {file.sha256: file.size for file in files if file.sha256 not in kept}
    view = PruneView(versions=[f"{version.name}:{version.version}" for version in unused], bytes=sum(freed.values()))
    if request.dry_run:
        return view, set()
    for version in unused:
        version.pruned = True
    for rollout in session.exec(select(Rollout).where(col(Rollout.version_id).in_(numbers))):
        rollout.standing = False
    session.exec(delete(ModelFile).where(col(ModelFile.version_id).in_(numbers) | col(ModelFile.sha256).in_(freed)))
    drop_scores(session, numbers, [each.id for each in sets])
    return view, set(freed) | forget_patches(session, col(Patch.target).in_(freed) | col(Patch.source).in_(freed))


def _in_use(session: Session) -> set[int | None]:
    """Find the versions that are assigned, are a last good version, are on their way to a device, or would go to a new
    one.
    """
    owns = (col(Target.rollout_id) == Assignment.rollout_id) & (col(Target.device_id) == Assignment.device_id)
    used: set[int | None] = set()
    of_model = cache(lambda name: Assignments(session, name))
    for assignment, target in session.exec(select(Assignment, Target).join(Target, owns)).all():
        good = of_model(assignment.model).last_good(target)
        used |= {assignment.version_id, target.previous_version_id, good.previous_version_id}
    awaited = select(Rollout.version_id).join(Target, col(Target.rollout_id) == Rollout.id)
    used.update(session.exec(awaited.where(Target.open, col(Target.state).in_(UNDECIDED))))
    for rollouts in standing_rollouts(session).values():
        standing = list(map(standing_of, rollouts))
        used.update(r.version_id for r, rule in zip(rollouts, standing, strict=True) if not is_covered(rule, standing))
    return used
