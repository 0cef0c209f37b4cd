import os
import shutil
import stat

import pytest

from jetfleet_protocol.messages import Desired
from jetfleet_protocol.signing import public_key_text, verify
from tests.support import models
from tests.support.fleet import run, wait_for
from tests.support.invariants import Application, Versions
from tests.support.mqtt import Peer, authority, device_tls


def server(*arguments, **options):
    return run("jetfleet_server", "server", *arguments, **options)


def restore(fleet, backup):
    fleet.stop()
    shutil.rmtree(fleet.home)
    server("restore", backup, "--dir", fleet.home)
    fleet.log_in()
    fleet.start()


def ahead(fleet, count):
    def shown():
        found = {device["device"]: device["differences"] for device in fleet.get("recovery")["ahead"]}
        return (
            len(found) == count and not any("not shown" in line for lines in found.values() for line in lines) and found
        )

    return wait_for(shown, f"{count} devices to be ahead")


def held_document(fleet, device):
    keys = [public_key_text(authority(fleet).signing_key)]
    return verify(keys, Desired, (device.state / "desired.signed").read_bytes())[0]


def in_step(device):
    """It has taken a document from the restored server."""
    wait_for(lambda: device.local()["position"][0] > 1, "a new epoch")


def test_a_restored_server_is_held_and_adopts_or_overrides_only_on_command(own_site, tmp_path):
    site, fleet, versions, backup = own_site, own_site.fleet, Versions(own_site), tmp_path / "backup.tar"
    kept, overridden, late = site.crowd({}, {}, {})
    site.roll_out(versions.push())

    def add_job(name, every, *select):
        fleet.cli("job", "add", name, "--model", site.name, "--source", "cam", "--every", every, *select)

    def jobs(device):
        return {job.name: job.every_s for job in held_document(fleet, device).jobs}

    for name in ("changed", "removed"):
        add_job(name, "1h", *site.select)
    server("backup", backup, "--dir", fleet.home)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    site.roll_out(versions.push())
    add_job("door", "1h", "--select", f"id={kept.id}")
    add_job("changed", "2h", *site.select)
    fleet.cli("job", "remove", "removed")
    newcomer = site.device()
    wait_for(lambda: site.serving() == [2] * 4 and not any("removed" in jobs(device) for device in site.devices))
    late.kill()

    with Application(kept, site.name, versions) as application:
        restore(fleet, backup)
        shown = ahead(fleet, 3)
        assert shown[kept.id] == [
            f"has {site.name}:2; the server would give it {site.name}:1",
            "has the job changed, unlike what the server would give it",
            "has the job door, unlike what the server would give it",
            "lacks the job removed",
        ]
        assert shown[newcomer.id][0] == "enrolled after the backup"
        assert "The server is held" in fleet.cli("recovery", "show").stdout
        for change in (
            ("rollout", "start", f"{site.name}:1"),
            ("token", "create"),
            ("device", "label", kept.id, "a=b"),
        ):
            assert "jetfleet recovery show" in fleet.cli(*change, status=1).stderr
        assert "--yes" in fleet.cli("recovery", "override", status=1).stderr
        assert site.serving()[:2] == [2, 2]

        fleet.cli("recovery", "override", "--yes", "--select", f"id={overridden.id}")
        wait_for(lambda: site.serving()[:2] == [2, 1])
        fleet.cli("recovery", "adopt")
        for device in (kept, newcomer):
            in_step(device)
        assert kept.view()["assigned"] == {site.name: 2}
        assert (jobs(kept), jobs(newcomer)) == ({"changed": 7200, "door": 3600}, {"changed": 7200})
        assert jobs(overridden) == {"changed": 3600, "removed": 3600}
        add_job("changed", "3h", *site.select)
        wait_for(lambda: jobs(kept)["changed"] == 10800, "the next change to end what was kept")
        assert jobs(newcomer) == {"changed": 7200}, "the restore lost its labels, so the change does not select it"
        fleet.cli("job", "remove", "changed")
        wait_for(lambda: jobs(newcomer) == {})

        late.start()
        wait_for(lambda: [alert["device"] for alert in fleet.get("alerts") if alert["kind"] == "ahead"] == [late.id])
        ahead(fleet, 1)
        fleet.cli("recovery", "adopt")
        in_step(late)
        assert (site.serving(), application.version) == ([2, 1, 2, 2], 2)

        assert "Push it again" in fleet.cli("rollout", "start", f"{site.name}:2", status=1).stderr
        assert "Push it again" in fleet.cli("device", "pin", overridden.id, f"{site.name}:2", status=1).stderr
        server("backup", tmp_path / "second.tar", "--dir", fleet.home)
        site.roll_out(versions.push(bad=True), status=1)
        wait_for(lambda: not any(device.update(site.name) for device in site.devices))
        assert site.serving() == [2, 1, 2, 2], "a rollback returns to what was adopted"
        assert site.push(models.scaler(tmp_path, 3)) == f"{site.name}:2"
        site.roll_out(f"{site.name}:2")
        assert site.serving() == [2] * 4
    assert len(kept.events("built")) <= 2


def test_a_device_that_serves_what_the_backup_assigns_stays_in_its_rollout(own_site, tmp_path):
    site, fleet, versions, backup = own_site, own_site.fleet, Versions(own_site), tmp_path / "backup.tar"
    device = site.device()
    for _ in range(2):
        site.roll_out(versions.push())
    server("backup", backup, "--dir", fleet.home)
    fleet.cli("job", "add", "door", "--model", site.name, "--source", "cam", "--every", "1h")
    wait_for(lambda: held_document(fleet, device).jobs)
    restore(fleet, backup)
    ahead(fleet, 1)
    fleet.cli("recovery", "adopt")
    fleet.cli("rollout", "rollback", 2, "--wait")
    assert site.serving() == [1]


def test_a_folder_put_back_by_hand_downgrades_nobody_either(own_site, tmp_path):
    site, fleet, versions = own_site, own_site.fleet, Versions(own_site)
    device = site.device()
    site.roll_out(versions.push())
    fleet.stop()
    shutil.copytree(fleet.home, tmp_path / "snapshot")
    fleet.start()
    site.roll_out(versions.push())
    fleet.stop()
    shutil.rmtree(fleet.home)
    (tmp_path / "snapshot").rename(fleet.home)
    for interval_s in range(2, 8):  # each start takes its generation further, and in the end past the device's
        fleet.configure(telemetry_interval_s=interval_s)
        fleet.start()
        ahead(fleet, 1)
        fleet.stop()
    assert device.infer(site.name, models.X).version == 2


@pytest.mark.parametrize("by_hand", [False, True])
def test_what_was_revoked_since_a_backup_stays_out_and_result_ids_go_forward(own_site, tmp_path, by_hand):
    site, fleet, backup = own_site, own_site.fleet, tmp_path / "backup.tar"
    witness, stolen, replaced = site.device(), site.enrolled_device(), site.enrolled_device()
    site.roll_out(site.push(models.scaler(tmp_path)), "--select", f"id={witness.id}")
    operators = {name: fleet.post("operators", name=name)["token"] for name in ("left", "stays")}
    token = fleet.json("token", "create")
    fleet.post("webhooks", name="old", url=f"https://127.0.0.1:{fleet.https_port}/unused")
    fleet.stop()
    shutil.copytree(fleet.home, tmp_path / "snapshot") if by_hand else server("backup", backup, "--dir", fleet.home)
    fleet.start()

    late = site.enrolled_device()
    site.new_device().cli("enroll", site.token(replaces=replaced.id))
    for command in (("operator", "left"), ("token", token["id"]), ("device", stolen.id), ("device", late.id)):
        fleet.cli(command[0], "revoke", command[1])
    fleet.cli("webhook", "remove", "old")
    wait_for(lambda: b"webhook:" in (witness.state / "revocations.signed").read_bytes())

    def new_result(after):
        wait_for(lambda: witness.view()["online"])
        fleet.cli("infer", witness.id, site.name, models.npz(tmp_path, **models.X))
        return wait_for(lambda: fleet.get("results", type="inference", after=after))[-1]["id"]

    last = new_result(0)
    if by_hand:
        fleet.stop()
        shutil.rmtree(fleet.home)
        (tmp_path / "snapshot").rename(fleet.home)
        fleet.start()
    else:
        restore(fleet, backup)
    wait_for(lambda: "handed back" in fleet.log)
    by_hand or fleet.cli("recovery", "adopt")
    codes = [
        fleet.http.get("devices", headers={"Authorization": f"Bearer {t}"}).status_code for t in operators.values()
    ]
    assert codes == [401, 200 if by_hand else 401]
    assert (fleet.json("token", "list"), fleet.get("webhooks")) == ([], [])
    assert [device["id"] for device in fleet.get("devices")] == [witness.id, replaced.id]
    for device in (stolen, replaced, late):
        with Peer(fleet.mqtt_port, device_tls(device), ["#"]) as peer:
            wait_for(lambda peer=peer: peer.last_error and peer.session is None, "a refusal")
    assert "was revoked" in site.new_device().cli("enroll", site.token(), "--id", late.id, status=1).stderr
    assert new_result(last) > last


def test_a_damaged_backup_or_a_folder_in_use_is_refused(shared_fleet, tmp_path):
    backup, target = tmp_path / "backup.tar", tmp_path / "restored"
    server("backup", backup, "--dir", shared_fleet.home)
    whole = backup.read_bytes()
    assert "exists" in server("backup", backup, "--dir", shared_fleet.home, status=1).stderr
    assert "not empty" in server("restore", backup, "--dir", shared_fleet.home, status=1).stderr
    for content in (whole[: len(whole) // 2], whole.replace(b"SQLite format 3", b"SQLite format 4"), b""):
        backup.write_bytes(content)
        assert "damaged, cut short" in server("restore", backup, "--dir", target, status=1).stderr
        assert list(target.iterdir()) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_may_back_up_another_users_server_but_not_write_there(tmp_path):
    server("init", "--dir", home := tmp_path / "server")
    os.chown(home / "keys", 1, 1)
    for command in (["admin"], ["keys", "rotate", "signing"], ["run"]):
        assert "sudo -u '#1'" in server(*command, "--dir", home, status=1).stderr
    assert "Wrote" in server("backup", tmp_path / "backup.tar", "--dir", home).stdout
