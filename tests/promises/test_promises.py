"""What a release has published must go on working. These files are only ever added to."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from jetfleet_protocol import messages
from jetfleet_protocol.encoding import decode, encode
from tests.promises.interface import names
from tests.support import models
from tests.support.fleet import Device, Fleet, run, wait_for

HERE = Path(__file__).parent
MESSAGES = json.loads((HERE / "messages.json").read_text())
STORED = sorted(HERE.glob("stored-*.tar.xz"))


def table(lines):
    return {thing: set(parts.split()) for thing, _, parts in (line.partition(":") for line in lines)}


def holds(now, then):
    """Fields may have been added."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_no_command_flag_route_field_setting_or_client_name_has_gone():
    now, then = table(names()), table((HERE / "interface.txt").read_text().splitlines())
    assert [thing for thing in then if thing not in now or then[thing] - now[thing]] == []
    assert now == then, "what is new must be pinned too: python -m tests.promises.pin"


@pytest.mark.parametrize("schema", messages.Message.__subclasses__(), ids=lambda schema: schema.kind)
def test_a_message_is_read_and_written_with_all_its_fields(schema):
    message, _ = decode(schema, json.dumps(MESSAGES[schema.kind]).encode())
    assert holds(json.loads(encode(message)), MESSAGES[schema.kind])


@pytest.mark.parametrize("archive", STORED, ids=lambda path: path.name)
def test_a_stored_server_backup_and_device_open_whole_and_go_on(archive, tmp_path):
    with tarfile.open(archive) as stored:
        stored.extractall(old := tmp_path / "old", filter="data")
    listings = json.loads((old / "listings.json").read_text())
    run("jetfleet_server", "server", "restore", old / "backup.tar", "--dir", tmp_path / "restored")
    for home in (tmp_path / "restored", old / "server"):
        with Fleet(tmp_path, home) as fleet:
            assert [path for path, then in listings.items() if not holds(fleet.get(path), then)] == []

    fleet = Fleet(tmp_path, old / "server")
    device = Device(fleet, tmp_path, "gate")
    shutil.copytree(old / "gate", device.state, dirs_exist_ok=True)
    device.configure(broker=f"127.0.0.1:{fleet.mqtt_port}")
    unsent = device.outbox()
    device.launch()
    try:
        wait_for(lambda: device.local()["models"].get("scaler", {}).get("state") == "serving", "it to serve offline")
        assert device.infer("scaler", models.X)["y"].tolist() == (3 * models.X["x"]).tolist()
        with fleet:
            wait_for(lambda: {(r["stream"], r["sequence"]) for r in fleet.get("results")} & set(unsent))
            fleet.cli("rollout", "rollback", 2, "--wait")
            assert (device.infer("scaler", models.X).version, device.view()["records_dropped"]) == (1, 0)
            assert "Downloading" not in device.log
    finally:
        device.close()


def test_each_schema_has_stored_data():
    migrations = HERE.parents[1].glob("server/jetfleet_server/store/migrations/versions/0*.py")
    assert {f"stored-{path.name[:4]}.tar.xz" for path in migrations} <= {path.name for path in STORED}
