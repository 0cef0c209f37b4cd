"""The tutorial's commands, as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import onnx
import pytest

from tests.support import testsets
from tests.support.frames import LABELS, spotter
from tests.support.needs import ROOT, skip_for_want_of
from tests.support.ports import reserved_ports
from tests.support.services import end

PAGE = (ROOT / "docs/tutorial.md").read_text()
FRAMEWORKS = ROOT / ".frameworks/bin"
DATA = "names: [red, green, blue]\ntrain: images/val\nval: images/val\n"


def follow(folder, *, exports):
    """All but the install. It takes free ports and a shorter shadow, and waits where a person would."""
    install, *steps = re.findall(r"(?ms)^```sh\n(.*?)^```", PAGE)
    assert "pip install" in install
    script = "".join(step for step in steps if exports or not step.startswith("yolo "))
    changes = {
        "--host localhost": "--host localhost --bind 127.0.0.1 --https-port {} --mqtt-port {}".format(
            *reserved_ports(2)
        ),
        "jetfleet token create": "until jetfleet status; do sleep 1; done\njetfleet token create",
        "python app.py": "while python app.py; do sleep 0.1; done >>app.log &\ncamera=$!",
        "--shadow 1m --wait": "--shadow 30s --min-frames 5 --wait\nuntil grep -q '^2 ' app.log; do sleep 0.1; done",
    }
    for old, new in changes.items():
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    script += "until tail -n1 app.log | grep -q '^1 '; do sleep 0.1; done\nkill $camera\n"
    program = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE)[0]
    (folder / "app.py").write_text(program.replace("VideoCapture(0)", "VideoCapture('camera.avi')"))
    video = cv2.VideoWriter(str(folder / "camera.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, (testsets.SIDE,) * 2)
    for number in range(2000):
        video.write(testsets.squares(number % 12)[0])
    video.release()
    cv2.imwrite(str(folder / "street.jpg"), testsets.squares(0)[0])
    (state := folder / ".local/state/jetfleet-agent").mkdir(parents=True)
    (state / "agent.toml").write_text('backend = "cpu"\nhttp = false\n')
    env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "JETFLEET_"))}
    env |= {"HOME": str(folder), "JETFLEET_STATE_DIR": str(state), "JETFLEET_SERVER_DIR": "server"}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(FRAMEWORKS)])
    with (log := folder / "log").open("w") as output:
        script = f"trap 'kill $(jobs -p) || true; wait' EXIT\n{script}"
        shell = subprocess.Popen(["bash", "-exc", script], cwd=folder, env=env, stdout=output, stderr=output)
    try:
        assert shell.wait(220) == 0, log.read_text()
    finally:
        end(shell)
    print(said := log.read_text())
    assert "Rollout 2 of detector:2 succeeded on 1 device" in said
    assert "rollout 2 was undone" in said
    assert (folder / "boxes.png").exists()
    assert re.search(r"(?m)^2 \['(red|green|blue)'", (folder / "app.log").read_text())


@pytest.mark.slow
def test_the_tutorial_from_the_exported_models_on(tmp_path):
    testsets.yolo(tmp_path / "dataset", 12, "images/val", "labels/val", DATA)
    metadata = {"author": "Ultralytics", "task": "detect", "imgsz": "[64, 64]", "names": str(dict(enumerate(LABELS)))}
    for name, factor in (("best", 1.0), ("retrained", 0.99)):
        onnx.helper.set_model_props(model := onnx.load(spotter(tmp_path, factor=factor)), metadata)
        onnx.save(model, tmp_path / f"{name}.onnx")
    follow(tmp_path, exports=False)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_tutorial_with_a_model_that_ultralytics_has_trained(tmp_path, monkeypatch):
    if not (FRAMEWORKS / "yolo").exists():
        skip_for_want_of("the frameworks, which `scripts/test --long` installs")
    for name, value in {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    testsets.yolo(tmp_path / "dataset", 96, "images/val", "labels/val", DATA)
    subprocess.run([FRAMEWORKS / "python", ROOT / "tests/frameworks/train.py"], cwd=tmp_path, check=True)
    follow(tmp_path, exports=True)
