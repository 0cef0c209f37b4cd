import shutil

from tests.support import boards, models
from tests.support.fleet import wait_for
from tests.support.models import X

SERIAL = "sys/firmware/devicetree/base/serial-number"


def clone_of(site, original, **settings):
    clone = site.new_device()
    shutil.copytree(
        original.state, clone.state, ignore=shutil.ignore_patterns("run", "current", "shown"), dirs_exist_ok=True
    )
    clone.configure(**settings)
    clone.launch()
    wait_for(lambda: "cloned" in [finding["code"] for finding in clone.local().get("findings", ())])
    assert clone.infer(site.name, X).version == 1
    return clone, wait_for(lambda: [a for a in site.fleet.json("alerts", *site.select) if a["kind"] == "cloned"])[0]


def test_a_card_on_another_module_serves_stays_away_and_is_named_with_the_remedy(site, tmp_path):
    original = site.device(host_root=boards.write(tmp_path / "one", {SERIAL: "1420000000001"}))
    site.deploy(models.scaler(tmp_path))
    clone, alert = clone_of(site, original, host_root=boards.write(tmp_path / "two", {SERIAL: "1420000000002"}))
    assert alert["device"] == original.id
    assert "serial 1420000000002. There, run `sudo systemd/install --token TOKEN --force`" in alert["message"]
    assert f"copy of {original.id}'s" in clone.cli("doctor", status=1).stdout
    assert "Disconnected" not in original.log
    assert "Connected" not in clone.log
    clone.stop()
    clone.cli("enroll", site.token(), "--force", "--id", clone.id)
    clone.start()
    wait_for(lambda: site.serving() == [1, 1])
    assert "Disconnected" not in original.log


def test_without_a_serial_the_server_tells_the_newer_one_to_stand_back(site, tmp_path):
    original = site.device()
    site.deploy(models.scaler(tmp_path))
    clone, _ = clone_of(site, original)
    connections = clone.log.count("Connected")
    site.deploy(models.scaler(tmp_path, 3))
    assert [device.infer(site.name, X).version for device in (original, clone)] == [2, 1]
    assert clone.log.count("Connected") == connections
