"""Rollouts over real agents."""

from contextlib import suppress
from datetime import datetime, timedelta, timezone

import numpy as np

from jetfleet_client import Client, InferenceError
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.interpreters import SimulatedJetson
from tests.support.models import X

STEPS = 100
WAVES = ("--waves", "1,100%", "--soak", "1s")
UNLUCKY = {"x": np.float32([[13, 0, 0, 0]])}


def test_bad_versions_stop_at_the_canaries_and_a_good_one_survives_a_dead_server(fleet, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    with fleet.site(tmp_path) as site:
        odd, *plain = devices = site.crowd(jetson.settings, {}, {}, {})
        site.deploy(models.laborious(tmp_path, STEPS))

        def stopped(model, *flags):
            refusal = site.roll_out(site.push(model, *flags), *WAVES, status=1).stderr
            rollout = fleet.get(f"rollouts/{fleet.get('rollouts')[-1]['id']}")
            assert (rollout["state"], site.serving()) == ("rolled_back", [1] * 4)
            tried = [target["device"] for target in rollout["devices"] if target["state"] != "cancelled"]
            assert (len(tried), tried[0]) == (2, odd.id)
            return refusal

        wrong = ("--samples", models.npz(tmp_path, **X), "--expected", models.npz(tmp_path, y=X["x"]))
        assert "differs from the reference" in stopped(models.laborious(tmp_path, STEPS, 2), *wrong)
        jetson.misbehave("overflow")
        assert f"TensorRT 10.3.0 ({odd.id}):\n  The fp16 engine" in stopped(
            models.laborious(tmp_path, STEPS, 3), "--fp16", "--samples", models.npz(tmp_path, **X)
        )
        [platform] = [view for view in fleet.get("platforms") if view["devices"] == [odd.id]]
        assert [(model["version"], model["passes"]) for model in platform["models"]] == [(1, True), (3, False)]
        jetson.misbehave("")
        assert "--max-slowdown" in stopped(models.laborious(tmp_path, 3 * STEPS))

        good = site.push(models.laborious(tmp_path, STEPS, 5))
        plan = fleet.json("rollout", "start", good, *WAVES, "--dry-run")
        assert sorted(device["wave"] for device in plan["devices"]) == [1, 1, 2, 2]
        assert all(65_000 < device["bytes"] < 100_000 for device in plan["devices"])
        rollout = site.assign(good, waves=["1"], soak_s=1, max_builds=1, max_slowdown=20)
        wait_for(lambda: (view := fleet.get(f"rollouts/{rollout}"))["wave"] == 2 and view["counts"].get("pending"))
        fleet.kill()
        fleet.start()
        assert "succeeded on 4 devices" in fleet.cli("rollout", "wait", rollout).stdout
        assert site.serving() == [5] * 4

        work = [(device.log.count("Downloading"), device.log.count("was built")) for device in devices]
        asked = datetime.now(timezone.utc)
        fleet.post(f"rollouts/{rollout}/rollback")
        done = site.reach(rollout, "rolled_back")
        print(
            "FIGURE rollback seen everywhere after",
            datetime.fromisoformat(done["finished_at"].replace("Z", "+00:00")) - asked,
        )
        assert [device.infer(site.name, X).version for device in devices] == [1] * 4
        assert work == [(device.log.count("Downloading"), device.log.count("was built")) for device in devices]
        shown = fleet.cli("rollout", "show", rollout, "--watch").stdout
        assert all(
            text in shown for text in ("Wave 1 passed its gate", "Asked for a rollback", plain[0].id, "smoke_only")
        )


def test_a_version_that_is_checked_on_a_busier_gpu_is_not_taken_for_slower(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    device = site.device(**jetson.settings)
    site.deploy(models.scaler(tmp_path, 1))
    jetson.misbehave("busy")
    site.deploy(models.scaler(tmp_path, 2))
    assert device.infer(site.name, X).version == 2


def test_the_checks_times_stand_if_the_active_engine_cannot_be_timed_again(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    device = site.device(**jetson.settings)
    site.deploy(models.scaler(tmp_path, 1))
    for file in (device.state / "plans").glob("*/*"):
        file.unlink()
    jetson.misbehave("busy")
    assert "--max-slowdown" in site.roll_out(site.push(models.scaler(tmp_path, 2)), status=1).stderr
    assert "cannot be timed again" in device.log


def test_staging_a_window_and_the_applications_lock_each_hold_a_switch(site, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "FAR-11")
    fleet, device = site.fleet, site.device()
    site.deploy(models.scaler(tmp_path, 1))
    second = site.push(models.scaler(tmp_path, 2))

    def window_around(moment):
        return f"{moment - timedelta(hours=1):%H:%M}-{moment + timedelta(hours=1):%H:%M}"

    def waiting_for(rollout, words):
        wait_for(lambda: words in fleet.get(f"rollouts/{rollout}")["devices"][0]["waiting_for"], words)
        assert device.infer(site.name, X).version == 1

    by_utc = site.assign(second, window=window_around(datetime.now(timezone.utc)))
    waiting_for(by_utc, "maintenance window")
    assert "--supersede" in site.roll_out(second, status=1).stderr
    by_its_zone = window_around(datetime.now(timezone(timedelta(hours=11))))
    rollout = site.assign(second, supersede=True, stage=True, window=by_its_zone)
    assert "is staged" in fleet.cli("rollout", "wait", rollout, "--staged").stdout
    assert fleet.get(f"rollouts/{by_utc}")["state"] == "superseded"
    with Client(device.state).hold():
        fleet.cli("rollout", "activate", rollout)
        waiting_for(rollout, "switch lock")
    site.reach(rollout, "succeeded")
    assert (device.infer(site.name, X).version, len(device.events("built"))) == (2, 2)


def test_latecomers_pins_labels_undeploying_and_pruning(site, tmp_path):
    fleet, name, first = site.fleet, site.name, site.device()
    for factor in (1, 2, 3, 4):
        site.push(models.scaler(tmp_path, factor))
    everywhere = site.reach(site.assign(f"{name}:2"), "succeeded")["id"]
    late = site.device()

    def settles_at(*versions):
        wait_for(lambda: site.serving() == list(versions), versions)
        wait_for(
            lambda: (
                not any(
                    set(r["counts"]) & {"pending", "rolling_back"} for r in fleet.get("rollouts") if r["model"] == name
                )
            )
        )

    def label(device, ring):
        fleet.http.patch(f"devices/{device.id}/labels", json={"labels": {"ring": ring}}).raise_for_status()

    settles_at(2, 2)
    label(first, "beta")
    beta = fleet.post("rollouts", model=f"{name}:3", select=[site.select[1], "ring=beta"])["id"]
    settles_at(3, 2)
    label(late, "beta"), label(first, None)
    settles_at(2, 3)

    fleet.cli("device", "pin", late.id, f"{name}:4", "--wait")
    fleet.cli("rollout", "rollback", beta, "--wait")
    assert (site.serving(), late.view()["pins"]) == ([2, 4], [name])
    assert fleet.json("model", "prune", name, "--keep", "1")["versions"] == [f"{name}:1"]
    assert "no version 1 any more" in site.roll_out(f"{name}:1", status=1).stderr
    assert (
        f"stays on {late.id}, pinned"
        in fleet.cli("model", "undeploy", name, "--select", f"id={late.id}", "--dry-run").stdout
    )
    fleet.cli("device", "unpin", late.id)
    settles_at(2, 2)

    fleet.cli("model", "undeploy", name, "--select", f"id={late.id}", "--yes")
    label(late, None)
    settles_at(2, None)
    fleet.post(f"rollouts/{everywhere}/rollback")
    settles_at(None, None)
    digest = fleet.get(f"models/{name}:3")["manifest"]["original"]["files"][0]["sha256"]
    assert f"{name}:3" in fleet.cli("model", "prune", name, "--keep", "1").stdout
    assert fleet.get(f"models/{name}")["version"] == 4
    assert (fleet.home / "files" / digest).exists() == any(
        version["manifest"]["original"]["files"][0]["sha256"] == digest for version in fleet.get("models")
    )


def test_a_device_reverts_by_itself_offline_and_a_soak_sees_errors(fleet, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    with fleet.site(tmp_path) as site, Client(tmp_path / f"{site.name}.1", reconnect_for=30) as client:
        device = site.device(**jetson.settings)
        site.deploy(models.scaler(tmp_path, 1))

        def version_for_unlucky():
            with suppress(InferenceError):
                return client.infer(site.name, UNLUCKY).version

        jetson.misbehave("crash_on_13")
        rollout = site.assign(site.push(models.scaler(tmp_path, 2)), soak_s=3600)
        wait_for(lambda: site.serving() == [2])
        fleet.stop()
        wait_for(lambda: version_for_unlucky() == 1, "the device to revert")
        device.stop()
        device.launch()
        assert version_for_unlucky() == 1
        fleet.start()
        assert "crashed the serving process" in site.reach(rollout, "rolled_back")["devices"][0]["failure"]["cause"]
        assert wait_for(lambda: device.events("reverted"))[0]["version"] == 2

        jetson.misbehave("fail_on_13")
        rollout = site.assign(site.push(models.scaler(tmp_path, 3)), soak_s=3600)
        wait_for(
            lambda: (
                (version_for_unlucky(), client.infer(site.name, X))
                and fleet.get(f"rollouts/{rollout}")["state"] == "rolled_back"
            )
        )
        assert (fleet.get(f"rollouts/{rollout}")["devices"][0]["failure"]["kind"], site.serving()) == ("errors", [1])


def test_a_canary_that_falls_silent_pauses_the_rollout(site, tmp_path):
    site.crowd({}, {})
    rollout = site.assign(site.push(models.scaler(tmp_path)), waves=["1"], soak_s=3600, offline_grace_s=0)
    wait_for(lambda: site.fleet.get(f"rollouts/{rollout}")["counts"].get("soaking"))
    (canary := site.devices[site.serving().index(1)]).kill()
    refusal = site.fleet.cli("rollout", "wait", rollout, status=1).stderr
    assert f"Inconclusive: {canary.id} fell silent after switching" in refusal
    assert f"rollout resume|cancel|rollback {rollout}" in refusal
    assert site.serving().count(1) == 1
