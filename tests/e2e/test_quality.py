"""A version that is worse than the last never answers: by its score, its engine's score, and its shadow."""

import itertools
import signal

import cv2
import numpy as np
import onnx
import pytest

from jetfleet_client import Client
from jetfleet_server.demo import examples
from tests.support import models, testsets
from tests.support.fleet import wait_for
from tests.support.frames import scene, spotter
from tests.support.interpreters import SimulatedJetson
from tests.support.quality import CHANGED, SHADOW, application, camera, first_version, next_version, roll_out_in_shadow


def test_a_version_that_scores_lower_is_refused_and_compared(site, tmp_path):
    device, fleet, name = site.device(), site.fleet, site.name
    first_version(site, tmp_path)
    assert "has no test set" in fleet.cli("model", "compare", f"{name}:1", f"{name}:1", status=1).stderr
    unknown = testsets.yolo(tmp_path / "unknown", yaml="names: [red, mauve, blue]\nval: images")
    said = next_version(site, "--color", "bgr", "--test-set", unknown, status=1).stderr
    assert (".txt, line " in said, "'mauve', which is unknown" in said) == (True, True)
    assert "labels are classes" in next_version(site, "--test-set", testsets.folders(tmp_path / "f"), status=1).stderr
    assert [version["accuracy"] for version in fleet.json("model", "list", name)] == [None]

    assert (
        "mAP50-95 33.3% on 12 pictures"
        in next_version(site, "--color", "bgr", "--test-set", testsets.coco(tmp_path / "set")).stdout
    )
    said = site.roll_out(f"{name}:2", status=1).stderr
    assert ("has 100.0%" in said, "--max-accuracy-drop 67%" in said) == (True, True)
    assert "has 100.0%" in fleet.cli("device", "pin", device.id, f"{name}:2", status=1).stderr
    compared = fleet.json("model", "compare", f"{name}:1", f"{name}:2")
    assert [(each["name"], each["after"]) for each in compared["classes"]] == [("blue", 0), ("red", 0), ("green", 1)]
    assert (compared["worse_pictures"][0]["after"], len(compared["worse_pictures"])) == (0, 12)
    assert "Worse by mAP50-95 on 2 of 3" in fleet.cli("model", "compare", f"{name}:1", f"{name}:2").stdout

    assert "mAP50-95 100.0%" in next_version(site, spotter(tmp_path, factor=1.01)).stdout
    site.roll_out(f"{name}:3")
    assert device.model(name)["accuracy"] == {"mAP50": 1, "mAP50-95": 1}
    assert "100.0% (the file: 100.0%)" in fleet.cli("model", "show", f"{name}:3").stdout
    later = site.device()
    wait_for(lambda: later.model(name).get("state") == "serving")
    assert (later.model(name).get("accuracy"), "test-set" in later.log) == (None, False)

    fleet.cli("model", "score", f"{name}:3", "--test-set", testsets.yolo(tmp_path / "small", 4, yaml=None))
    assert "no score on the model's present" in fleet.cli("model", "compare", f"{name}:1", f"{name}:3", status=1).stderr
    assert "on 4 pictures" in fleet.cli("model", "score", f"{name}:1").stdout
    assert "test sets that were replaced" in fleet.cli("model", "prune", name).stdout
    assert fleet.cli("model", "prune", name).stdout.startswith("Every version")
    site.roll_out(f"{name}:2", "--max-accuracy-drop", "67%", CHANGED)
    assert site.serving() == [2, 2]


def test_pushing_again_restores_a_lost_model_file_or_test_set(fleet, tmp_path):
    def lose(chosen):
        for path in filter(chosen, list((fleet.home / "files").iterdir())):
            path.unlink()

    with fleet.site(tmp_path) as site:
        device, test_set = site.device(), testsets.coco(tmp_path / "set")
        first_version(site, tmp_path)
        model = spotter(tmp_path, factor=1.01)
        before = set((fleet.home / "files").iterdir())
        next_version(site, model, "--test-set", test_set)
        stored = set((fleet.home / "files").iterdir())
        lose(lambda path: path not in before)
        next_version(site, model, "--test-set", test_set)
        lose(lambda path: path.read_bytes() == model.read_bytes())
        next_version(site, model)
        assert set((fleet.home / "files").iterdir()) == stored
        site.roll_out(f"{site.name}:2")
        assert device.model(site.name)["accuracy"] == {"mAP50": 1, "mAP50-95": 1}


def test_an_engine_that_loses_accuracy_on_the_canary_never_answers(site, tmp_path):
    """Its FP16 engine loses the scores near 0.9. The check's sample has none, and the file is as good as ever."""
    (jetson := SimulatedJetson(tmp_path, "8.6.1")).misbehave("lossy")
    device, name = site.device(**jetson.settings), site.name
    first_version(site, tmp_path, "--test-set", testsets.yolo(tmp_path / "set"))
    assert "mAP50-95 100.0%" in next_version(site, "--precision", "fp16").stdout
    with application(camera(device, name)) as versions:
        said = site.roll_out(f"{name}:2", status=1)
    assert f"and that of {name}:1 has 100.0%" in said.stdout + said.stderr
    assert versions == {1}
    site.roll_out(f"{name}:2", "--max-accuracy-drop", "80%")
    assert 0.2 < device.model(name)["accuracy"]["mAP50"] < 0.8


def test_a_shadow_stops_a_worse_version_on_every_device_and_lets_a_good_one_through(site, tmp_path):
    (green, mixed), fleet, name = site.crowd({}, {"capture": True}), site.fleet, site.name
    first_version(site, tmp_path)
    next_version(site, "--color", "bgr")
    next_version(site, spotter(tmp_path, factor=1.01), "--resize", "stretch", "--filter", "pillow")
    fleet.cli("model", "capture", name, "--max-score", 0.1)
    lawn, client = testsets.squares(0, 0)[0], Client(green.state)
    lawn[:8, :8, 1] = 255
    with application(camera(mixed, name), lambda: client.predict(name, lawn)) as versions:
        said = roll_out_in_shadow(site, f"{name}:2", status=1)
        assert ("--min-agreement is 90%" in said.stdout + said.stderr, versions) == (True, {1})
        shadows = {
            t["device"]: t["shadow"] for t in fleet.get(f"rollouts/{fleet.get('rollouts')[-1]['id']}")["devices"]
        }
        report = shadows[mixed.id]
        assert (report["verdict"], report["classes"]["red"][0], report["shadow_ms"] > 0) == ("disagrees", 0, True)
        assert {each["reason"] for each in wait_for(lambda: fleet.json("captures", "list", "--model", name))} == {
            "disagreement"
        }
        roll_out_in_shadow(site, f"{name}:3")
        wait_for(lambda: versions == {1, 3})
    assert "100.0% agreement on" in fleet.cli("rollout", "show", fleet.get("rollouts")[-1]["id"]).stdout


def test_a_shadow_without_frames_or_without_room_is_inconclusive(site, tmp_path):
    (idle, small), name = site.crowd({}, {"swap": "unload-first"}), site.name
    first_version(site, tmp_path)
    next_version(site, "--threshold", 0.3)
    client = Client(idle.state)
    with application(lambda: client.predict(name, scene() * 0)):  # on which both find nothing
        paused = site.reach(site.assign(f"{name}:2", quality={"shadow_s": 2, "min_frames": 1}), "paused")
    assert f"On {idle.id}: Only 0 frames" in paused["reason"]
    assert f"On {small.id}: Two engines do not fit" in paused["reason"]
    assert site.serving() == [1, 1]
    site.fleet.cli("rollout", "resume", paused["id"], "--wait")
    assert site.serving() == [2, 2]


@pytest.mark.parametrize("fault", ["crash", "hang", "restart"])
def test_a_shadow_of_tensors_is_given_up_when_it_fails_and_goes_on_after_a_restart(fault, site, tmp_path):
    device, name = site.device(), site.name
    reference = site.push(models.scaler(tmp_path, 2))
    assert "No selected device serves" in site.roll_out(reference, *SHADOW, status=1).stderr
    site.roll_out(reference)
    client = Client(device.state)
    with application(lambda: client.infer(name, models.X)) as versions:
        rollout = site.assign(site.push(models.scaler(tmp_path, 2.1)), quality={"shadow_s": 3600})
        before = wait_for(lambda: (report := device.model(name).get("shadow")) and report["frames"] > 2 and report)
        assert before["agreed"] == before["compared"]
        (shadow,), (serving,) = device.runtime_processes("answer"), device.runtime_processes("serve")
        if fault == "restart":
            device.kill()
            wait_for(lambda: not device.runtime_processes("answer"), "the shadow to end with its agent")
            assert device.start().model(name)["shadow"]["frames"] >= before["frames"]
            wait_for(lambda: device.runtime_processes("answer"))
            site.fleet.cli("rollout", "cancel", rollout, "--wait")
        else:
            shadow.send_signal(signal.SIGSEGV if fault == "crash" else signal.SIGSTOP)
            failure = site.reach(rollout, "rolled_back")["devices"][0]["failure"]
            assert failure["kind"] == "shadow_crashed"
            assert ("Segmentation" if fault == "crash" else "did not answer") in failure["cause"]
        wait_for(lambda: not device.runtime_processes("answer"))
    assert (versions, device.runtime_processes("serve")) == ({1}, [serving])


@pytest.mark.timeout(500)
def test_on_pretrained_weights_three_common_mistakes_are_stopped_and_a_harmless_change_is_not(site, tmp_path):
    """The test set is model-labelled: crops of photographs, under the class that the first version is sure of."""
    example, device, name, random = examples.pretrained(tmp_path), site.device(), site.name, np.random.default_rng(0)
    site.deploy(example.model, "--task", "classification", "--labels", example.labels, "--samples", example.samples)
    client, frames = Client(device.state), []
    for photo in [cv2.imread(str(example.samples / each)) for each in examples.PHOTOS[:4]] * 12:
        top, left = random.integers(0, 100, 2)
        if (answer := client.predict(name, crop := photo[top : top + 300, left : left + 350])).scores[
            0
        ] > answer.scores[1] + 0.1:
            (folder := tmp_path / "set" / answer.labels[0]).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(folder / f"{len(frames)}.png"), crop)
            frames.append(crop)

    def altered(change):
        model = onnx.load(example.model)
        for weights in (each for each in model.graph.initializer if each.name.startswith("fc.")):
            weights.CopyFrom(
                onnx.numpy_helper.from_array(np.float32(change(onnx.numpy_helper.to_array(weights))), weights.name)
            )
        onnx.save(model, path := tmp_path / "retrained.onnx")
        return path

    assert "top-1 100.0%" in site.fleet.cli("model", "score", name, "--test-set", tmp_path / "set").stdout
    next_version(site, altered(lambda weights: np.roll(weights, 1, axis=0)))
    next_version(site, "--color", "bgr")
    next_version(site, "--mean", "0", "--std", "1")
    next_version(site, altered(lambda weights: weights * random.normal(1, 0.01, weights.shape)))
    stream = itertools.cycle(frames)
    with application(lambda: client.predict(name, next(stream))) as versions:
        for version in (2, 3, 4):
            print("FIGURE", said := site.roll_out(f"{name}:{version}", status=1).stderr)
            assert "has a top-1 of" in said
        said = roll_out_in_shadow(site, f"{name}:2", "--max-accuracy-drop", "100%", status=1)
        assert "it had 0.0% agreement" in said.stdout + said.stderr
        assert versions == {1}
        # Other tests' load changes the requests' latency.
        roll_out_in_shadow(site, f"{name}:5", "--max-slowdown", 1000)
        wait_for(lambda: versions == {1, 5})
