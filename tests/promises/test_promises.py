"""What a release has published must go on working. These files are only ever added to."""

import json
import shutil
import tarfile
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from pydantic import BaseModel

from jetfleet_client.vision.tasks import TASKS
from jetfleet_protocol import compare, messages
from jetfleet_protocol.capabilities import CAPABILITIES
from jetfleet_protocol.encoding import decode, encode
from jetfleet_protocol.manifest import Manifest
from tests.promises.interface import documented, names, table
from tests.support import models
from tests.support.fleet import Device, Fleet, run, wait_for

HERE = Path(__file__).parent
MESSAGES = json.loads((HERE / "messages.json").read_text())
STORED = sorted(HERE.glob("stored-*.tar.xz"))


def holds(now, then):
    """Fields may have been added."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def listing(fleet, path, then):
    """Kinds of alert may have been added, each with its default rule."""
    if path != "alert-rules":
        return fleet.get(path)
    return [rule for rule in fleet.get(path) if rule["kind"] in {old["kind"] for old in then}]


def test_no_documented_command_flag_route_field_setting_or_client_name_has_gone():
    now, then = table(names()), table((HERE / "interface.txt").read_text().splitlines())
    assert [thing for thing in then if thing not in now or then[thing] - now[thing]] == []
    unpinned = [thing for thing, parts in documented().items() if thing not in then or parts - then[thing]]
    assert unpinned == [], "what the docs newly show must be pinned too: python -m tests.promises.pin"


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
            assert [path for path, then in listings.items() if not holds(listing(fleet, path, then), then)] == []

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


def manifest_settings(covered, kind=Manifest, setting=""):
    """List each field and each choice that a manifest can hold, but for those that a capability covers."""
    if get_origin(kind) is Literal:
        return {f"{setting}={value}" for value in get_args(kind)} - covered
    if get_origin(kind) or not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return set().union(*(manifest_settings(covered, inner, setting) for inner in get_args(kind)))
    fields = {f"{kind.__name__}.{name}": field.annotation for name, field in kind.model_fields.items()}
    return set().union(*({key, *manifest_settings(covered, fields[key], key)} for key in fields.keys() - covered))


def test_whatever_a_manifest_has_gained_since_the_first_release_needs_a_capability():
    covered = set().union(*(capability.settings for capability in CAPABILITIES.values()))
    kinds = {f"Task.kind={task}" for task in TASKS}
    kinds |= {f"Comparator.kind={kind}" for kind in (*compare.DISTANCES, *compare.COMPLAINTS)}
    assert manifest_settings(covered) | (kinds - covered) == set((HERE / "first-manifest.txt").read_text().split())


def test_each_schema_has_stored_data():
    migrations = HERE.parents[1].glob("server/jetfleet_server/store/migrations/versions/0*.py")
    assert {f"stored-{path.name[:4]}.tar.xz" for path in migrations} <= {path.name for path in STORED}
