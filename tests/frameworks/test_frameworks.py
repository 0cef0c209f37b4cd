"""Real exports, pushed as they come and served, against each framework's own pre- and postprocessing."""

import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from jetfleet_client import Client
from tests.support.needs import ROOT, skip_for_want_of

pytestmark = [pytest.mark.long, pytest.mark.slow, pytest.mark.timeout(900)]

# The task that each must become, and flags for those whose exporter says nothing about them.
EXPORTS = {
    "yolo11n": ("yolov8",),
    "yolo11n-seg": ("yolo-seg",),
    "yolo11n-pose": ("yolo-pose",),
    "yolo11n-obb": ("yolo-obb",),
    "yolo11n-cls": ("classification",),
    "yolo26n-seg": ("yolo-seg-e2e",),
    "yolo26n-pose": ("yolo-pose-e2e",),
    "yolo26n-obb": ("yolo-obb-e2e",),
    "rtdetr-l": ("rt-detr-ultralytics",),
    "RTDetr": ("rt-detr",),
    "DFine": ("rt-detr",),
    "RfDetr": ("rf-detr",),
    "Segformer": ("semantic",),
    "yolox": ("yolox", "--task", "yolo"),
    "yolox-decoded": ("yolox-decoded", "--task", "yolox"),
    "ssdlite": ("boxes", "--task", "ssd", "--filter", "opencv"),
}
PIXEL, SCORE, IOU = 1, 0.01, 0.98


def exported(name, scratch):
    """Exports take up to two minutes, so JETFLEET_TEST_EXPORTS can name a folder that keeps them."""
    folder, python = Path(os.environ.get("JETFLEET_TEST_EXPORTS", scratch), name), ROOT / ".frameworks/bin/python"
    if not (folder / "found.npz").exists():
        if not python.exists():
            skip_for_want_of("the frameworks, which `scripts/test --long` installs")
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([python, Path(__file__).with_name("export.py"), name, folder], check=True)
    return folder


def distances(answer, theirs, size, threshold):
    """Yield how far each of the framework's predictions is from its twin, and fail if either side has more."""
    theirs = {key: np.clip(v, 0, size * 2) if key == "boxes" and len(v) else v for key, v in theirs.items()}
    ours = {key: getattr(answer, key) for key in theirs}
    unmatched = set(range(len(answer)))
    for row in range(len(theirs["classes"])):
        if "boxes" in theirs and not (theirs["boxes"][row, 2:] > theirs["boxes"][row, :2]).all():
            continue  # it lies outside the picture
        figures = []
        for own in (each for each in unmatched if answer.classes[each] == theirs["classes"][row]):
            apart = {
                key: np.abs(ours[key][own] - theirs[key][row]).max() for key in theirs.keys() - {"masks", "classes"}
            }
            figures.append((sum(apart.values()), own, apart))
        if not figures or min(figures)[0] > 5 * PIXEL:
            assert theirs["scores"][row] < threshold + SCORE, f"row {row} is missing"
            continue
        _, own, apart = min(figures)
        unmatched.remove(own)
        if "masks" in theirs:
            one, other = answer.masks[own], theirs["masks"][row] > 0
            apart["masks"] = 1 - (one & other).sum() / (one | other).sum()
        yield apart
    # Ultralytics drops a box whose mask is empty.
    assert [
        o
        for o in unmatched
        if answer.scores[o] > threshold + SCORE and ("masks" not in theirs or answer.masks[o].any())
    ] == []


@pytest.mark.parametrize("name", EXPORTS)
def test_it_finds_what_its_framework_finds(name, site, tmp_path):
    folder, (kind, *flags), device = exported(name, tmp_path), EXPORTS[name], site.device()
    site.deploy(folder / "model.onnx", "--samples", folder / "photos", *flags)
    shown = site.fleet.json("model", "show", site.name)
    task, worst = shown["manifest"]["task"], {}
    assert (task["kind"], device.model(site.name)["verdict"]) == (kind, "verified")
    with np.load(folder / "found.npz") as found, Client(device.state) as client:
        for photo in sorted((folder / "photos").iterdir()):
            theirs = {key.partition("/")[2]: found[key] for key in found if key.startswith(photo.stem)}
            answer = client.predict(site.name, photo)
            size = cv2.imread(str(photo)).shape[1::-1]
            for apart in distances(answer, theirs, size, task["decoding"]["threshold"]):
                worst = {key: max(float(value), worst.get(key, 0)) for key, value in apart.items()} | {
                    "count": worst.get("count", 0) + 1
                }
    print(f"FIGURE {name}: {worst} {shown['warnings']}")
    limits = {"scores": SCORE, "masks": 1 - IOU, "boxes": PIXEL, "corners": PIXEL, "keypoints": PIXEL}
    assert worst.pop("count") >= 5
    assert {key: value for key, value in worst.items() if value > limits[key]} == {}
    site.fleet.cli("infer", device.id, site.name, photo, "--draw", tmp_path / "drawn.png")
