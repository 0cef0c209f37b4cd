"""Opening the database and the files, wherever the settings put them."""

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.config import Config
from jetfleet_server.store.bucket_files import BucketFiles
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.home import Home
from jetfleet_server.store.objects import Objects
from jetfleet_server.store.tables import Fleet


def open_database(home: Home, config: Config) -> Database:
    """server.db, for as long as it has not been moved."""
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
