"""Where everything lies in the server's folder."""

import os
from pathlib import Path

SYSTEM_DIR = Path("/var/lib/jetfleet-server")


def default_home() -> Path:
    if chosen := os.environ.get("JETFLEET_SERVER_DIR"):
        return Path(chosen)
    return SYSTEM_DIR if os.geteuid() == 0 or SYSTEM_DIR.is_dir() else Path.home() / ".local/state/jetfleet-server"


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root = root.absolute()
        self.config = root / "server.toml"
        self.operator = root / "operator.toml"
        self.database = root / "server.db"
        self.ca = root / "ca.crt"
        self.keys = root / "keys"
        self.files = root / "files"
        self.uploads = root / "uploads"
        self.readers = root / "readers"
        self.run = root / "run"  # made again at each start
        self.lock = self.run / "server.lock"

    def create(self) -> None:
        for folder in (self.root, self.keys, self.files, self.uploads, self.readers, self.run):
            folder.mkdir(0o700, parents=True, exist_ok=True)
