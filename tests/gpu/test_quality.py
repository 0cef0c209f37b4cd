"""A real engine's score on a test set, and its shadow on frames that the kernels prepare."""

from jetfleet_client import Client
from tests.support import testsets
from tests.support.fleet import wait_for
from tests.support.frames import scene
from tests.support.quality import SHADOW, application, first_version, next_version


def test_the_canary_scores_its_engine_and_a_shadow_gets_whole_frames(site, gpu_device, tmp_path):
    device, name = gpu_device(), site.name
    first_version(site, tmp_path, "--test-set", testsets.yolo(tmp_path / "set"))
    assert device.model(name)["accuracy"] == {"mAP50": 1, "mAP50-95": 1}
    next_version(site, "--color", "bgr")
    next_version(site, "--filter", "pillow")  # it reads the rows that the first version's client leaves out
    client, frame = Client(device.state), scene(6)
    wait_for(lambda: client.models()[name]["kernels"])
    with application(lambda: client.predict(name, frame)) as versions:
        said = site.roll_out(f"{name}:2", *SHADOW, "--max-accuracy-drop", "100%", status=1)
        assert ("it had 0.0% agreement" in said.stdout + said.stderr, versions) == (True, {1})
        site.roll_out(f"{name}:3", *SHADOW)
        wait_for(lambda: versions == {1, 3})
