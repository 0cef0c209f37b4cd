"""Where everything lies in the state folder."""

import os
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root = root.absolute()
        self.config = root / "agent.toml"
        self.database = root / "agent.db"
        self.desired = root / "desired.signed"
        self.revocations = root / "revocations.signed"
        self.active = root / "active.json"
        self.platform = root / "platform.json"
        self.shadows = root / "shadows.json"
        self.captured = root / "captured.json"
        self.reserve = root / "reserve"
        self.baselines = root / "baselines.json"
        self.identity = root / "identity"
        self.key_changes = root / "key-changes"
        self.releases = root / "releases"
        self.before_upgrade = root / "before-upgrade"
        self.files = root / "files"
        self.engines = root / "engines"
        self.plans = root / "plans"
        self.timings = root / "timings"
        self.logs = root / "logs"
        self.work = root / "work"
        self.jobs = root / "jobs"  # only in a folder of format 1, until each job has migrated its list
        self.current = root / "current"
        self.shown = root / "shown"
        self.run = root / "run"
        self.status = self.run / "status.json"
        self.agent_lock = self.run / "agent.lock"
        self.serving_lock = self.run / "serve.lock"
        self.switch_lock = self.run / "switch.lock"
        self.helper_request = self.run / "helper-request"
        self.heartbeat = self.run / "heartbeat.json"
        self.serving_log = self.run / "serving.log"

    def create(self, may_be_read_only: bool = False) -> None:
        """Members of the folder's group can reach the inference socket and the active plans, and nothing else.

        Serving writes only to run/, which the installer puts in memory, so it outlives a disk that turns read-only.
        """
        private = (self.identity, self.files, self.engines, self.plans, self.timings, self.logs, self.work)
        try:
            if os.geteuid() == 0 and self.identity.exists() and self.identity.stat().st_uid != 0:
                raise PermissionError("its owner could not read what root writes there")
            for folder in (self.root, self.run, self.current, self.shown, *private):
                folder.mkdir(0o700 if folder in private else 0o750, parents=True, exist_ok=True)
                if not os.access(folder, os.W_OK) and (folder == self.run or not may_be_read_only):
                    raise PermissionError(f"{folder} is not writable")
        except OSError as error:
            raise JetfleetError(
                f"Cannot use the state folder {self.root}: {error.strerror or error}.",
                "Run as its owner (sudo -u jetfleet after the installer), or choose another with --state-dir.",
            ) from None

    def build_log(self, model: str) -> Path:
        return self.logs / f"{model}.log"


def damaged_copy(database: Path) -> Path:
    return database.with_name(f"damaged-{database.name}")
