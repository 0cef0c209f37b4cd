"""Push, roll out, serve and report, with real processes and the real broker."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jetfleet_client import BadInput, Client, UnknownModel
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.models import X


def test_a_model_reaches_the_selected_devices_and_their_answers_come_back(site, tmp_path):
    fleet, name = site.fleet, site.name
    chosen, other = site.device(), site.device()
    fleet.cli("device", "label", chosen.id, "site=[bold]Köln", "rack=1")
    assert fleet.json("device", "label", chosen.id, "rack-")["labels"] == {"site": "[bold]Köln", "test": name}
    site.push(models.scaler(tmp_path), "--samples", models.npz(tmp_path, x=models.normal(8, 4)))
    assert "succeeded on 1 device" in site.roll_out(f"{name}:1", "--select", "site=[bold]Köln").stdout

    listed = {device["id"]: device for device in fleet.json("device", "list")}
    assert listed[chosen.id].keys() >= {"id", "online", "labels", "platform", "telemetry", "local_url", "models"}
    assert listed[other.id]["models"] == {}
    model = listed[chosen.id]["models"][name]
    assert [model[key] for key in ("version", "state", "precision", "verdict")] == [1, "serving", "fp32", "verified"]
    assert model["engine"] == hashlib.sha256(next(chosen.state.glob("plans/*/plan")).read_bytes()).hexdigest()
    assert "site=[bold]Köln" in fleet.cli("device", "list").stdout
    assert json.loads(chosen.cli("status", "--json").stdout)["models"][name] == model
    assert f"{name}:1 serving, fp32, verified" in chosen.cli("status").stdout
    assert "8 real samples" in fleet.cli("model", "show", name).stdout

    answer = chosen.infer(name, X)
    assert (answer["y"].tolist(), answer.version, answer.engine) == ([[2, 4, 6, 8]], 1, model["engine"])
    np.save(tmp_path / "in.npy", [1.0, 0, 0, 5])
    fleet.cli("infer", chosen.id, name, tmp_path / "in.npy", "--output", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["y"].tolist() == [[2, 0, 0, 10]]
    assert "is not active" in fleet.cli("infer", other.id, name, tmp_path / "in.npy", status=1).stderr

    wait_for(
        lambda: sum(r.get("requests", 0) for r in fleet.get("results", model=name)) == 2, "both requests' summaries"
    )
    inferences = [r for r in fleet.json("results", "--device", chosen.id) if r["type"] == "inference"]
    assert [(r["model"], r["version"], r["engine"]) for r in inferences] == [(name, 1, model["engine"])]
    assert chosen.view()["telemetry"]["memory_total_mb"] > 0
    assert f"Building {name}:1" in fleet.cli("device", "logs", chosen.id).stdout
    for listing in (
        ("model", "list"),
        ("rollout", "list"),
        ("results",),
        ("platforms",),
        ("device", "show", chosen.id),
    ):
        assert f"{name}:1" in fleet.cli(*listing).stdout


def test_swaps_drop_no_request_and_a_wrong_version_never_serves(site, tmp_path):
    device, name = site.device(), site.name
    assert "smoke_only" in site.fleet.cli("model", "push", models.scaler(tmp_path, 1), "--name", name).stderr
    site.roll_out(name)
    assert device.model(name)["verdict"] == "smoke_only"
    done = threading.Event()

    def keep_asking(client):
        seen = set()
        while not done.wait(0.005):
            answer = client.infer(name, X)
            seen.add((answer.version, float(answer["y"][0, 0])))
        return seen

    with Client(device.state, reconnect_for=0) as client, ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking, client) for _ in range(2)]
        try:
            site.deploy(models.scaler(tmp_path, 2))
            wrong = ("--samples", models.npz(tmp_path, **X), "--expected", models.npz(tmp_path, y=X["x"] * 4))
            refusal = site.deploy(models.scaler(tmp_path, 3), *wrong, status=1).stderr
            site.roll_out(f"{name}:1")
        finally:
            done.set()
    assert [asker.result() for asker in askers] == [{(1, 1.0), (2, 2.0)}] * 2
    assert "Output 'y' differs from the reference by 0.25" in refusal
    assert len(device.events("built")) == 3, "going back to version 1 builds nothing"


def test_several_tensors_keep_their_names_and_types_and_wrong_ones_are_explained(site, tmp_path):
    device, model, inputs = site.device(), models.embedding(tmp_path), models.embedding_inputs(5)
    site.deploy(model, "--shape", "ids:1x1:1x8:1x16")
    answer = device.infer(site.name, inputs)
    for output, expected in models.reference(model, inputs).items():
        np.testing.assert_array_equal(answer[output], expected, strict=True)
    for changes, complaint in [
        ({"extra": X["x"]}, "inputs are"),
        ({"ids": inputs["ids"].astype(np.int32)}, "must be int64, not int32"),
        ({"ids": inputs["ids"][0]}, r"must have shape 1x\?, not 5"),
        (models.embedding_inputs(17), "ids is 1x17, but the engine takes ids from 1x1 to 1x16"),
        ({"ids": np.array([["a"]])}, "not an array of numbers"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            device.infer(site.name, inputs | changes)
    with pytest.raises(UnknownModel, match=f"Active: {site.name}"):
        device.infer("another", inputs)


def test_an_offline_device_is_pending_and_catches_up(site, tmp_path):
    device = site.enrolled_device()
    refusal = site.roll_out(site.push(models.scaler(tmp_path)), "--timeout", "1s", status=1).stderr
    assert f"(offline): {device.id}" in refusal
    assert "is offline" in site.fleet.cli("device", "logs", device.id, status=1).stderr
    device.start()
    wait_for(lambda: device.model(site.name).get("state") == "serving")
