"""The agent's releases: wheels and offline bundles that an admin has pushed."""

import re
import tarfile
import zipfile
import zlib
from collections import Counter
from pathlib import Path

from packaging.version import InvalidVersion, Version
from sqlmodel import Session, col, select

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File
from jetfleet_server.core.errors import Conflict, NotFound
from jetfleet_server.devices.storage import all_reports
from jetfleet_server.schemas.models import NOT_UPLOADED
from jetfleet_server.schemas.operations import MAX_RELEASE_BYTES, ReleaseView
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.rollouts import AgentRelease

IN_WHEEL = re.compile(r"jetfleet-([\w.]{1,40})\.dist-info/METADATA")
IN_BUNDLE = re.compile(r"[^/]+/wheels/jetfleet-([\w.]{1,40})-py3-none-any\.whl")


def take_upload(files: Files, file: File) -> AgentRelease:
    """Read the version from an uploaded file, and keep the file."""
    if not (path := files.find(file.sha256)):
        raise Conflict(f"{file.name} {NOT_UPLOADED}", "Push again.")
    if (size := path.stat().st_size) > MAX_RELEASE_BYTES:
        raise JetfleetError(f"{file.name} is over {MAX_RELEASE_BYTES >> 30} GiB.", "Give the agent's wheel or bundle.")
    try:
        version, is_wheel = _version_in(path)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, InvalidVersion, OSError, LookupError):
        raise JetfleetError(
            f"{file.name} is neither a whole wheel of jetfleet nor a whole bundle.",
            "Make one with `pip wheel --no-deps .` or `systemd/bundle FILE.tar.gz` in a checkout.",
        ) from None
    name = f"jetfleet-{version}-py3-none-any.whl" if is_wheel else f"jetfleet-{version}.tar.gz"  # pip goes by it
    release = AgentRelease(version=version, name=name, sha256=file.sha256, size=size)
    files.keep(release.file(), path)
    files.drop_uploads([file])
    return release


def add_release(session: Session, release: AgentRelease) -> ReleaseView:
    if (known := _latest(session).get(release.version)) is None or known.sha256 != release.sha256:
        session.add(release)
        session.flush()
    return next(view for view in release_views(session) if view.version == release.version)


def find_release(session: Session, version: str) -> AgentRelease:
    if release := _latest(session).get(version.strip().removeprefix("v")):
        return release
    raise NotFound(f"No agent of version {version} has been pushed.", "`jetfleet agent list` shows those that have.")


def release_views(session: Session) -> list[ReleaseView]:
    running = Counter(report.agent_version for report in all_reports(session).values())
    return [
        ReleaseView(
            kind="wheel" if release.name.endswith(".whl") else "bundle",
            devices=running[release.version],
            **release.model_dump(include={"version", "size", "sha256", "created_at"}),
        )
        for release in sorted(_latest(session).values(), key=lambda release: Version(release.version))
    ]


def _latest(session: Session) -> dict[str, AgentRelease]:
    return {each.version: each for each in session.exec(select(AgentRelease).order_by(col(AgentRelease.id)))}


def _version_in(path: Path) -> tuple[str, bool]:
    with path.open("rb") as file:
        is_wheel = file.read(2) == b"PK"
    if is_wheel:
        with zipfile.ZipFile(path) as wheel:
            found = [match[1] for name in wheel.namelist() if (match := IN_WHEEL.fullmatch(name))]
    else:
        with tarfile.open(path) as bundle:
            found = [match[1] for member in bundle if (match := IN_BUNDLE.fullmatch(member.name))]
    return str(Version(found[0])), is_wheel
