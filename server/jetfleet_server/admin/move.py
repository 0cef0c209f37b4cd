"""`jetfleet server move`: from SQLite and the server's disk to PostgreSQL and a bucket."""

from collections.abc import Iterator
from contextlib import closing

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import exclusive, move_durably
from jetfleet_protocol.wording import counted
from jetfleet_server.core.config import load_config
from jetfleet_server.core.home import Home
from jetfleet_server.store.bucket_files import BucketFiles
from jetfleet_server.store.copying import copy_rows
from jetfleet_server.store.database import Database
from jetfleet_server.store.opening import open_files


def move(home: Home) -> Iterator[str]:
    """Copy the database and the files, and yield a line for each step. It deletes nothing, and may be run again."""
    config = load_config(home)
    if not (config.database or config.s3_url):
        raise JetfleetError("server.toml names nowhere to move to.", "Set `database`, `s3_url` or both.")
    home.create()
    with exclusive(home.lock, "server"):
        if isinstance(files := open_files(home, config), BucketFiles):
            yield f"Copied {counted(files.fill_bucket(), 'file')} to {config.s3_url}."
        if config.database and home.database.exists():
            with closing(Database(home.database)) as source, closing(Database(config.database)) as target:
                rows = copy_rows(source, target)
            move_durably(home.database, kept := home.root / "moved-server.db")
            yield f"Copied {counted(rows, 'row')} to PostgreSQL. The old database is {kept}."
