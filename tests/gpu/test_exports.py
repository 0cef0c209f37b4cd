"""Real exports, as tests/frameworks makes them, rolled out with no flags."""

import json

import numpy as np
import pytest

from jetfleet_client import Client
from tests.frameworks.test_frameworks import exported
from tests.support.fleet import wait_for


@pytest.mark.parametrize("name", ["rtdetr-l", "DFine", "yolo11n-seg", "yolo11n-pose"])
def test_it_builds_passes_and_finds_the_frameworks_best_box(name, site, gpu_device, tmp_path):
    folder, device = exported(name, tmp_path), gpu_device()
    site.deploy(folder / "model.onnx", "--samples", folder / "photos")
    model = device.model(site.name)
    print("FIGURE", name, json.dumps(model["errors"]), model["latency_ms"], "ms;", device.events("built")[0]["message"])
    assert model["verdict"] == "verified"
    with Client(device.state) as client, np.load(folder / "found.npz") as found:
        wait_for(lambda: client.models()[site.name]["kernels"])
        for _ in range(4):
            answer = client.predict(site.name, folder / "photos/coffee.png")
            best = np.clip(found["coffee/boxes"][0], 0, (600, 400) * 2)
            row = np.abs(answer.boxes - best).max(axis=1).argmin()
            assert answer.boxes[row] == pytest.approx(best, abs=1)
            assert answer.scores[row] == pytest.approx(found["coffee/scores"][0], abs=0.03)
            if answer.masks is not None:
                assert np.mean(answer.masks[row] != found["coffee/masks"][0]) < 0.002
            if answer.keypoints is not None:
                assert answer.keypoints[row] == pytest.approx(found["coffee/keypoints"][0], abs=1)
