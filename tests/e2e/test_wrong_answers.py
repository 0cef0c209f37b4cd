"""With default settings, a version that answers wrongly or slowly does not stay."""

import csv
import io

import numpy as np
import pytest

from jetfleet_client import Client
from tests.support import detectors, models
from tests.support.fleet import wait_for
from tests.support.models import X

LARGE = {"x": X["x"] + 200}


def alerts(site, kind):
    mine = {device.id for device in site.devices}
    return [alert for alert in site.fleet.get("alerts") if alert["kind"] == kind and alert["device"] in mine]


def test_nan_fails_a_soak_and_with_no_soak_the_device_goes_back_by_itself(site, tmp_path):
    fleet, device = site.fleet, site.device(results_flush_s=0.2)
    site.deploy(models.softmax(tmp_path, written_out=False))
    overflowing = site.push(models.softmax(tmp_path, written_out=True))
    with Client(device.state) as client:

        def ask():
            """Never ten bad answers in a row."""
            return [client.infer(site.name, inputs) for inputs in (X, LARGE)][1]

        rollout = site.assign(overflowing, soak_s=3600)
        wait_for(lambda: ask() and fleet.get(f"rollouts/{rollout}")["state"] == "rolled_back")
        assert fleet.get(f"rollouts/{rollout}")["devices"][0]["failure"]["kind"] == "errors"
        wait_for(lambda: any(r["errors"] for r in fleet.get("results", device=device.id, type="summary")))

        rollout = fleet.json("rollout", "start", overflowing, *site.select, "--wait")["id"]
        assert np.isnan(ask()["y"]).all(), "raw tensors come back as they are"
        wait_for(lambda: ask().version == 1, "the device to go back")
    wait_for(lambda: "1 device failed (reverted)" in fleet.cli("rollout", "show", rollout).stdout)
    wait_for(lambda: "requests failed" in str(alerts(site, "update_failed")))
    assert "NaN or infinity in output 'y'" in fleet.cli("device", "logs", device.id).stdout


def test_a_version_that_is_slow_only_on_real_requests_is_given_up_after_the_switch(site, tmp_path):
    device, batch = site.device(), {"x": np.ones((256, 4), np.float32)}
    site.deploy(models.scaler(tmp_path), "--max-batch", 256)
    with Client(device.state) as client:
        for _ in range(30):
            client.infer(site.name, batch)
        samples = ("--samples", models.npz(tmp_path, **X))
        site.deploy(models.laborious(tmp_path, 4), "--max-batch", 256, *samples)
        wait_for(lambda: client.infer(site.name, batch).version == 1, "the device to go back")
    failure = wait_for(lambda: site.fleet.get("rollouts")[-1]["reason"] and alerts(site, "update_failed"))[0]
    assert "for the application's requests" in str(failure)


def test_nan_boxes_fail_with_that_cause_and_a_masks_infinity_is_no_error(site, tmp_path):
    fleet, device = site.fleet, site.device(results_flush_s=0.2)
    table = detectors.OUTPUTS["yolov8"]
    (boxes,) = table.values()
    nodes = [
        models.node("ReduceMax", ["images"], ["most"], keepdims=0),
        models.node("Exp", ["most"], ["raised"]),
        models.node("Mul", ["raised", "zero"], ["nothing"]),
        models.node("Add", ["table", "nothing"], ["y"]),
        models.node("Identity", ["masked"], ["mask"]),
    ]
    weights = {"table": boxes, "zero": np.float32(0), "masked": np.float32([[0, -np.inf]])}
    model = models.save(tmp_path, nodes, {"images": [1, 3, 64, 64]}, {"y": list(boxes.shape), "mask": [1, 2]}, weights)
    site.deploy(model, "--task", "yolov8")

    def infer(value, status):
        arrays = models.npz(tmp_path, images=np.full((1, 3, 64, 64), value, np.float32))
        return fleet.cli("infer", device.id, site.name, arrays, status=status)

    assert "0.900" in infer(0.5, 0).stdout
    for _ in range(3):
        assert "NaN or infinity in output 'y'" in infer(200, 1).stderr

    def counted(field):
        return sum(record[field] for record in fleet.get("results", device=device.id, type="summary"))

    wait_for(lambda: counted("requests") == 4)
    assert counted("errors") == 3
    wait_for(lambda: infer(200, 1) and alerts(site, "error_rate"))


def test_a_weak_check_is_refused_for_rollouts_and_pins_unless_it_is_allowed(site, tmp_path):
    device, reference = site.device(), site.push(models.scaler(tmp_path), "--precision", "fp16")
    for command in (("rollout", "start", reference, *site.select), ("device", "pin", device.id, reference)):
        refusal = site.fleet.cli(*command, status=1).stderr
        assert "--samples" in refusal
        assert "--allow-weak-check" in refusal
    site.roll_out(reference, "--allow-weak-check")
    assert site.serving() == [1]


@pytest.mark.parametrize("text", ["نیم\u200cفاصله\u00a0👩\u200d🔬\u3000赤\U0001fae8"])  # noqa: RUF001
def test_joiners_and_wide_spaces_stay_in_labels_tables_and_exports(site, tmp_path, text):
    fleet, device = site.fleet, site.device()
    (labels := tmp_path / "labels.txt").write_text(f"a\nb\nc\n{text}\n", encoding="utf-8")
    site.deploy(models.softmax(tmp_path, written_out=False), "--task", "classification", "--labels", labels)
    assert text in fleet.cli("infer", device.id, site.name, models.npz(tmp_path, **X)).stdout
    wait_for(lambda: fleet.get("results", device=device.id, type="inference"))
    exported = fleet.cli("results", "--device", device.id, "--type", "inference", "--format", "csv").stdout
    assert next(csv.DictReader(io.StringIO(exported)))["label"] == text

    fleet.cli("device", "label", device.id, f"owner={text}", "a.b=1", "a-b=2", "a_b=3")
    assert text in fleet.cli("device", "list", "--select", f"owner={text}").stdout
    assert "control character" in fleet.cli("device", "label", device.id, "owner=a\x1b[2Jb", status=1).stderr
    metrics = fleet.http.get(f"{fleet.operator['url']}/metrics").text
    assert all(label in metrics for label in ('label_a_dot_b="1"', 'label_a_dash_b="2"', 'label_a_b="3"'))
