from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from cryptography import x509

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables import SCHEMA
from tests.support.fleet import run


def test_the_migrations_make_exactly_the_tables(tmp_path):
    with closing(Database(tmp_path / "db")) as database, database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SCHEMA) == []


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    with closing(Database(tmp_path / "db")) as database, database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(JetfleetError, match="from a newer jetfleet"):
        Database(tmp_path / "db")


def test_certificates_suit_any_clock_and_secrets_are_private(shared_fleet):
    for path in shared_fleet.home.rglob("*.crt"):
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        assert (certificate.not_valid_before_utc.year, certificate.not_valid_after_utc.year) == (1970, 9999)
    secrets = [shared_fleet.home / "operator.toml", *shared_fleet.home.rglob("*.key")]
    assert [path.stat().st_mode & 0o777 for path in secrets] == [0o600] * 5


def test_a_server_is_neither_made_nor_run_twice(shared_fleet, tmp_path):
    def refusal(*arguments):
        return run("jetfleet_server", "server", *arguments, status=1).stderr

    assert "already holds a server" in refusal("init", "--dir", shared_fleet.home)
    assert "Another server" in refusal("run", "--dir", shared_fleet.home)
    assert "server init" in refusal("run", "--dir", tmp_path)
    assert "no scheme or port" in refusal("init", "--dir", tmp_path, "--host", "https://example:1")
    run(
        "jetfleet_server",
        "server",
        "init",
        "--dir",
        tmp_path,
        "--bind",
        "127.0.0.1",
        "--https-port",
        shared_fleet.https_port,
    )
    assert "https_port" in refusal("run", "--dir", tmp_path)
