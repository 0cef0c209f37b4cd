"""Pushing models as people have them, and what comes of them on a device."""

import hashlib

import numpy as np
from PIL import Image

from tests.support import detectors, models
from tests.support.interpreters import SimulatedJetson
from tests.support.wrong_files import WRONG_FILES, matmul_with_weights_in


def stored(fleet):
    return [path for folder in ("files", "uploads") for path in (fleet.home / folder).rglob("*")]


def test_a_bad_file_is_refused_with_nothing_stored_by_the_command_and_by_the_api(fleet, tmp_path):
    cases = {}
    for kind in ("lfs", "plan", "newer_plan"):
        (tmp_path / f"{kind}.onnx").write_bytes(WRONG_FILES[kind][0])
        cases[tmp_path / f"{kind}.onnx"] = WRONG_FILES[kind][1]
    cases[matmul_with_weights_in(tmp_path, "gone.bin")] = "gone.bin, which is missing"
    cases[matmul_with_weights_in(tmp_path, "../w.bin")] = "outside the model's folder"
    cases[matmul_with_weights_in(tmp_path, "w.bin")] = "w.bin is cut short"
    (tmp_path / "w.bin").write_bytes(bytes(8))
    for path, cause in cases.items():
        assert cause in fleet.cli("model", "push", path, "--name", "m", status=1).stderr

    for path in list(cases)[::3]:
        file = {"name": "m.onnx", "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "size": path.stat().st_size}
        fleet.http.put(f"files/{file['sha256']}", content=path.read_bytes()).raise_for_status()
        assert cases[path] in fleet.http.post("models", json={"name": "m", "files": [file]}).json()["cause"]
    assert (fleet.get("models"), stored(fleet)) == ([], [])

    fleet.stop()
    fleet.configure(intake_memory_mb=20)
    fleet.start()
    assert "intake_memory_mb" in fleet.cli("model", "push", models.scaler(tmp_path), "--name", "m", status=1).stderr
    assert stored(fleet) == []


def test_a_detector_from_a_settings_file_gives_boxes_in_the_pictures_pixels(site, tmp_path):
    fleet, device = site.fleet, site.device()
    model = models.answering(tmp_path, detectors.OUTPUTS["yolov8"])
    Image.new("RGB", (640, 320)).save(picture := tmp_path / "street.png")
    (tmp_path / "labels.txt").write_text("\r\n".join(detectors.LABELS), encoding="utf-8-sig")
    settings = f'name = "{site.name}"\nmodel = "{model.name}"\ntask = "yolov8"\nlabels = "labels.txt"\n'
    (tmp_path / "m.toml").write_text(settings + 'samples = "street.png"\nprecision = "fp16"\n')
    assert f"Pushed {site.name}:1" in fleet.cli("model", "push", tmp_path / "m.toml").stdout
    flags = ("--task", "yolo", "--labels", tmp_path / "labels.txt", "--samples", picture, "--fp16")
    assert site.push(model, *flags) == f"{site.name}:1"
    site.roll_out(site.name)

    answer = fleet.json("infer", device.id, site.name, picture, "--draw", tmp_path / "out.png")
    assert [(p["label"], p["box"]) for p in answer["predictions"]] == [
        ("person", [80, 40, 240, 240]),
        ("car", [320, 80, 600, 280]),
    ]
    with Image.open(tmp_path / "out.png") as drawn:
        assert (drawn.getpixel((80, 150)) != (0, 0, 0), drawn.getpixel((150, 150))) == (True, (0, 0, 0))
    assert "output0 by channel 0, detections 0" in fleet.cli("model", "show", site.name).stdout

    (tmp_path / "labels.txt").write_text("person\nbicycle\ntruck\n")
    refusal = site.roll_out(site.push(model, *flags), status=1).stderr
    assert "label 2 was 'car' and is 'truck'" in refusal
    site.roll_out(site.name, "--allow-interface-change")
    assert "detections 0" in fleet.cli("rollout", "show", fleet.get("rollouts")[-1]["id"]).stdout
    assert len(device.events("built")) == 1


def test_each_platform_gets_the_graph_that_it_can_parse_or_the_rollout_is_refused(site, tmp_path):
    fleet = site.fleet
    old, cpu = site.device(**SimulatedJetson(tmp_path, "8.4.1").settings), site.device()
    nodes = [models.node("Mod", ["x", "x"], ["y"], "wrap", fmod=1)]
    pushed = fleet.cli(
        "model", "push", models.save(tmp_path, nodes, {"x": [4]}, {"y": [4]}), "--name", f"{site.name}.mod"
    )
    checked = fleet.cli("model", "check", f"{site.name}.mod", status=1)
    refused = site.roll_out(f"{site.name}.mod", status=1)
    for text in (pushed.stderr, checked.stdout, refused.stderr):
        assert "Mod ('wrap') needs TensorRT 8.5" in text
    assert fleet.get(f"devices/{cpu.id}")["assigned"] == {}

    model = models.vision_transformer(tmp_path, external=False)
    site.deploy(model, "--fp16", "--samples", models.npz(tmp_path, pixels=models.normal(4, 3, 32, 32)))
    manifest, inputs = fleet.get(f"models/{site.name}")["manifest"], {"pixels": models.normal(1, 3, 32, 32)}
    rewritten = manifest["variants"][1]["files"][0]["sha256"]
    assert [(device.state / "files" / rewritten).exists() for device in (old, cpu)] == [True, False]
    for device in (old, cpu):
        np.testing.assert_allclose(
            device.infer(site.name, inputs)["logits"], models.reference(model, inputs)["logits"], atol=1e-2
        )


def test_weight_files_reach_the_device_and_are_part_of_the_version(site, tmp_path):
    device, model = site.device(), models.heavy(tmp_path, 1, save_as_external_data=True, location="w.bin")
    site.deploy(model)
    np.testing.assert_allclose(device.infer(site.name, models.X)["y"], models.reference(model, models.X)["y"], 1e-4)
    (tmp_path / "w.bin").write_bytes(bytes(4) + (tmp_path / "w.bin").read_bytes()[4:])
    assert site.push(model) == f"{site.name}:2"


def test_fp32_is_tried_when_fp16_fails_only_if_allowed_and_is_reported(site, tmp_path):
    jetson = SimulatedJetson(tmp_path, "10.3.0")
    jetson.misbehave("overflow")
    device, model = site.device(**jetson.settings), models.scaler(tmp_path)
    fp16 = ("--fp16", "--samples", models.npz(tmp_path, **models.X))
    assert "--fp32-retry" in site.deploy(model, *fp16, status=1).stderr
    site.deploy(model, *fp16, "--fp32-retry")
    status = device.model(site.name)
    assert (status["precision"], status["retried_in_fp32"], status["update"]) == ("fp32", True, None)
    assert "fp32, because fp16 failed" in site.fleet.cli("model", "show", site.name).stdout
    built = len(device.events("built"))
    device.stop()
    assert device.start().infer(site.name, models.X).engine == status["engine"]
    assert len(device.events("built")) == built
