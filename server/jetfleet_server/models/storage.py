"""Find and add model versions. A version never changes once it is made."""

import difflib
import re

from sqlmodel import Session, col, delete, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Manifest
from jetfleet_server.core.errors import NotFound
from jetfleet_server.intake.operator_table import Survey
from jetfleet_server.store.tables.models import ModelFile, ModelVersion


def find_version(session: Session, reference: str) -> ModelVersion:
    """Find NAME:VERSION, or the latest version of NAME."""
    name, colon, number = reference.strip().partition(":")
    if colon and not re.fullmatch(r"v?[0-9]{1,9}|latest", number):
        raise JetfleetError(f"{reference[:80]!r} is not a model version.", "Write NAME:VERSION, as in detector:3.")
    versions = {version.version: version for version in list_versions(session, name)}
    if not name or not versions:
        close = difflib.get_close_matches(name[:64], model_names(session), n=1)
        remedy = f"Did you mean {close[0]}?" if close else "Push one with `jetfleet model push`."
        raise NotFound(f"There is no model {name[:80]!r}.", remedy)
    wanted = int(number.removeprefix("v")) if number not in ("", "latest") else max(versions)
    if wanted not in versions:
        raise NotFound(
            f"{name} has no version {wanted}{' any more' * (0 < wanted < max(versions))}.",
            f"Its latest is {max(versions)}.",
        )
    return versions[wanted]


def list_versions(session: Session, name: str | None = None) -> list[ModelVersion]:
    query = (
        select(ModelVersion)
        .where(~col(ModelVersion.pruned))
        .order_by(col(ModelVersion.name), col(ModelVersion.version))
    )
    return list(session.exec(query.where(ModelVersion.name == name) if name else query))


def model_names(session: Session) -> list[str]:
    return list(session.exec(select(ModelVersion.name).distinct().order_by(col(ModelVersion.name))))


def add_version(
    session: Session, draft: Manifest, survey: Survey, warnings: list[str], adopted: bool = False
) -> ModelVersion:
    """Add a version under the next number.

    An adopted one keeps its own number, unless that has been given out again.
    """
    taken = session.exec(select(ModelVersion.version).where(ModelVersion.name == draft.name)).all()
    number = draft.version if adopted and draft.version not in taken else max(taken, default=0) + 1
    manifest = draft.model_copy(update={"version": number})
    version = ModelVersion(
        name=manifest.name,
        version=manifest.version,
        digest=manifest.digest,
        manifest_json=manifest.model_dump_json(),
        survey_json=survey.model_dump_json(),
        warnings=warnings,
        has_files=not adopted,
    )
    session.add(version)
    session.flush()
    session.add_all(ModelFile(sha256=sha256, version_id=version.id) for sha256 in {f.sha256 for f in manifest.files})
    return version


def complete_version(
    session: Session, number: int, draft: Manifest, survey: Survey, warnings: list[str]
) -> ModelVersion:
    """Complete an adopted version whose files have been pushed again."""
    version = session.get_one(ModelVersion, number)
    before = col(ModelFile.sha256).in_({file.sha256 for file in (*version.manifest().files, *draft.files)})
    version.manifest_json = draft.model_copy(update={"version": version.version}).model_dump_json()
    version.survey_json, version.warnings, version.has_files = survey.model_dump_json(), warnings, True
    session.exec(delete(ModelFile).where(col(ModelFile.version_id) == number, before))  # not the test set's
    session.add_all(ModelFile(sha256=sha256, version_id=number) for sha256 in {file.sha256 for file in draft.files})
    return version
