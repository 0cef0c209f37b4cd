"""One server with its own Mosquitto, moved from SQLite to PostgreSQL and back."""

import json
import shutil

from jetfleet_protocol import topics
from tests.support import models
from tests.support.fleet import Fleet, run, wait_for
from tests.support.invariants import Application, ResultCounts, Versions
from tests.support.mqtt import as_device
from tests.support.quality import score_and_capture

LISTINGS = ("rollouts", "rollouts/1", "models", "operators", "alert-rules", "duties", "silences")


def server(fleet, *arguments, **options):
    return run("jetfleet_server", "server", *arguments, "--dir", fleet.home, **options)


def listings(fleet):
    found = {path: fleet.get(path) for path in LISTINGS}
    found["rollouts/1"].pop("devices")
    for version in found["models"]:
        version.pop("offline")  # which the device is for a while after each restart
    return found | {"results": fleet.get("results", type="inference"), "audit": fleet.get("audit")[:5]}


def test_a_fleet_moves_whole_outlasts_a_crash_of_the_database_and_comes_back_from_a_backup(postgres, tmp_path):
    with Fleet(tmp_path) as fleet, fleet.site(tmp_path) as site:
        device, versions, counts = site.device(), Versions(site), ResultCounts(fleet)
        site.roll_out(versions.push())
        fleet.cli("infer", device.id, site.name, models.npz(tmp_path, **models.X))
        fleet.cli("alerts", "set", "hot", "--threshold", 90)
        wait_for(lambda: fleet.get("results", type="inference"))
        before = listings(fleet)
        fleet.configure(database=postgres.new_database())
        assert "Stop it first" in server(fleet, "move", status=1).stderr
        fleet.stop()
        assert "server move" in server(fleet, "run", status=1).stderr
        assert "rows to PostgreSQL" in server(fleet, "move").stdout
        fleet.start()
        assert listings(fleet) == before

        shutil.copytree(fleet.home, tmp_path / "second")
        (second := Fleet(tmp_path, tmp_path / "second")).http.close()
        assert "Another server uses this database" in server(second, "run", status=1).stderr

        with Application(device, site.name, versions):
            site.roll_out(versions.push())
            postgres.stop()
            wait_for(lambda: device.unsent() > 2)
            counts.look(device)
            assert "storage fails" in fleet.cli("device", "list", status=1).stderr
            postgres.start()
            site.roll_out(versions.push(bad=True), status=1)
            fleet.cli("rebuild", "--wait")
            fleet.cli("rollout", "rollback", 2, "--wait")
        counts.check()

        before = listings(fleet)
        server(fleet, "backup", tmp_path / "backup.tar")
        fleet.stop()
        shutil.rmtree(fleet.home)
        server(fleet, "restore", tmp_path / "backup.tar")
        assert "already holds a fleet" in server(fleet, "move", status=1).stderr
        fleet.configure(database="")
        fleet.log_in()
        fleet.start()
        assert {**listings(fleet), "operators": 0} == {**before, "operators": 0}


def test_results_are_filtered_alike_and_no_devices_text_fails_a_query(postgres, tmp_path):
    fleet = Fleet(tmp_path)
    fleet.configure(database=postgres.new_database())
    server(fleet, "move")
    bodies = [
        {"type": "inference", "predictions": [{"label": "cat", "score": 0.9}, {"label": "dog", "score": 0.2}]},
        {"type": "inference", "predictions": [{"label": "dog", "score": 0.7}], "job": "door"},
        {"predictions": [{"label": 1, "score": "high"}, 7], "model": "a\0", "type": "\0", "note": "\\u0000"},
        {"predictions": "x"},
    ]
    records = [{"sequence": 1 + n + (1 << 40), "kind": "result", "at": 0, "body": b} for n, b in enumerate(bodies)]
    finding = {"code": "unwritable", "severity": "error", "cause": "a\0", "remedy": "b"}
    report = {"agent_version": "\0", "capabilities": [], "findings": [finding]}
    with fleet, fleet.site(tmp_path) as site, as_device(device := site.enrolled_device()) as peer:
        for kind, message in (
            ("status", {"session": "s", "serial": 1, "report": report}),
            ("records", {"stream": "s", "sent_at": 0, "records": records}),
        ):
            peer.publish(topics.up(device.id, kind), json.dumps(message).encode())
        assert wait_for(lambda: fleet.get("results"))[2]["note"] == "\\u0000"
        assert wait_for(lambda: fleet.get("alerts"))

        def found(**wanted):
            return [result["sequence"] - (1 << 40) for result in fleet.get("results", **wanted)]

        assert found(label="dog") == found(min_score=0.5) == found(type="inference") == [1, 2]
        assert found(label="dog", min_score=0.5) == found(job="door") == [2]
        assert found(after=fleet.get("results")[2]["id"]) == [4]


def test_test_sets_and_captures_move_and_are_kept_within_their_limit(postgres, tmp_path):
    with Fleet(tmp_path) as fleet, fleet.site(tmp_path) as site:
        capture = score_and_capture(fleet, site.device(capture=True), tmp_path)
        jpeg = fleet.http.get(f"captures/{capture['id']}/picture").content
        fleet.stop()
        fleet.configure(database=postgres.new_database(), captures_limit_mb=1e-4)
        server(fleet, "move")
        fleet.start()
        assert fleet.http.get(f"captures/{capture['id']}/picture").content == jpeg
        fleet.cli("model", "push", "--from", "squares:1", "--color", "bgr")
        assert fleet.json("model", "compare", "squares:1", "squares:2")["worse_pictures"]
        wait_for(lambda: not fleet.get("captures"), "the limit to be kept")
