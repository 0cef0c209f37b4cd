"""Opening the database and the files, wherever the settings put them."""

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.core.config import Config
from jetfleet_server.core.home import Home
from jetfleet_server.store.bucket_files import BucketFiles
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.objects import Objects
from jetfleet_server.store.tables.base import Fleet


def open_database(home: Home, config: Config) -> Database:
    """Open server.db if it is there, and otherwise the PostgreSQL database that it was moved to."""
    if home.database.exists():
        return Database(home.database)
    if not config.database:
        raise JetfleetError(f"{home.database} is missing.", "Restore a backup, or set `database` in server.toml.")
    with (database := Database(config.database)).read() as session:
        if session.get(Fleet, 1):
            return database
    database.close()
    raise JetfleetError("The database holds no fleet.", "Check `database`, or run `jetfleet server move` where it is.")


def open_files(home: Home, config: Config) -> Files:
    if not config.s3_url:
        return Files(home)
    (objects := Objects(config.s3_url, config.s3_endpoint)).require_access()
    return BucketFiles(home, objects)
