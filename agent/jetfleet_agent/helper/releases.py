"""The releases under /opt/jetfleet. `current` runs, and `helper` is the last that has proved itself."""

import filecmp
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from jetfleet_agent.helper import untrusted
from jetfleet_agent.helper.commands import ENVIRONMENT, LAST_BYTES, systemctl
from jetfleet_agent.host.commands import run_command
from jetfleet_protocol.manifest import File
from jetfleet_protocol.storage import BLOCK_BYTES, write_atomically

PREFIX, UNIT_FOLDER = Path("/opt/jetfleet"), Path("/etc/systemd/system")
AGENT, RUNTIME = "jetfleet-agent.service", "jetfleet-runtime.service"
HELPER_UNITS = ("jetfleet-helper.service", "jetfleet-helper.path")
INSTALL_DEADLINE_S = 3600


class UpgradeFailed(Exception):
    """Its text is the cause, for the operator."""


def linked(name: str) -> Path:
    return (PREFIX / name).resolve()


def install(download: Path, file: File, version: str) -> Path:
    """Install beside the running release, from a copy that the agent cannot change after its digest is checked."""
    shutil.rmtree(incoming := PREFIX / "incoming", ignore_errors=True)
    incoming.mkdir(0o700)
    with tempfile.TemporaryDirectory(dir=incoming) as scratch:
        digest = hashlib.sha256()
        with untrusted.opened(download) as source, (copy := Path(scratch, Path(file.name).name)).open("wb") as target:
            while block := source.read(min(BLOCK_BYTES, file.size - target.tell())):
                digest.update(block)
                target.write(block)
        if digest.hexdigest() != file.sha256:
            raise UpgradeFailed(f"{file.name} does not match its signed digest.")
        printed = run(linked("helper") / "units/install", "--beside", "--from", copy)
    release = Path(printed.splitlines()[-1])
    if (found := run(release / "bin/jetfleet-agent", "--version").strip()) != version:
        raise UpgradeFailed(f"{file.name} holds version {found}, and not {version}.")
    return release


def run(*command: str | Path) -> str:
    ended = run_command(list(map(str, command)), ENVIRONMENT, INSTALL_DEADLINE_S, LAST_BYTES)
    if ended.problem:
        raise UpgradeFailed(ended.output.strip() or f"{command[0]} {ended.problem}.")
    return ended.output


def use(release: Path) -> None:
    _point("current", release, (AGENT, RUNTIME))


def confirm(release: Path, old: Path) -> None:
    """Hand the helper over to the new release, and delete those that nothing needs."""
    (release / "worked").touch()
    _point("previous", old, ())
    _point("helper", release, HELPER_UNITS)
    remove_unused()


def remove_unused() -> None:
    """The serving process may have outlived the release that started it."""
    running = [word for each in psutil.process_iter(["cmdline"]) for word in (each.info["cmdline"] or [])[:1]]
    for release in set((PREFIX / "releases").iterdir()) - set(map(linked, ("current", "previous", "helper"))):
        if not any(Path(program).is_relative_to(release) for program in running):
            shutil.rmtree(release)


def serve_alike(one: Path, other: Path) -> bool:
    def sources(release: Path) -> dict[Path, bytes]:
        folder = next(release.glob("lib/*/site-packages"))
        found = (path for name in ("jetfleet_runtime", "jetfleet_client") for path in (folder / name).rglob("*"))
        return {p.relative_to(folder): p.read_bytes() for p in found if p.is_file() and p.suffix != ".pyc"}

    same_unit = filecmp.cmp(one / "units" / RUNTIME, other / "units" / RUNTIME, shallow=False)
    return same_unit and sources(one) == sources(other)


def _point(name: str, release: Path, units: tuple[str, ...]) -> None:
    for unit in units:
        write_atomically(UNIT_FOLDER / unit, (release / "units" / unit).read_bytes())
    (draft := PREFIX / f"{name}.new").unlink(missing_ok=True)
    draft.symlink_to(release)
    draft.replace(PREFIX / name)
    os.sync()
    systemctl("daemon-reload")
