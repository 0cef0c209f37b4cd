"""From a push to boxes: compressed pictures, HTTP, counts, and a device whose kernels are wrong."""

import cv2
import httpx
import pytest

from jetfleet_client import BadInput, Client
from tests.support.fleet import wait_for
from tests.support.frames import LABELS, PATCHES, found, scene, spotter
from tests.support.interpreters import SimulatedJetson


def deploy(site, folder, *flags):
    cv2.imwrite(str(picture := folder / "scene.png"), scene())
    (labels := folder / "labels.txt").write_text("\n".join(LABELS))
    site.deploy(spotter(folder), "--task", "yolov8", "--labels", labels, "--samples", picture, *flags)
    return picture


def test_the_client_http_and_infer_give_one_answer_and_it_is_counted(site, tmp_path):
    device = site.device(**SimulatedJetson(tmp_path, "8.6.1", driver=["-DGRAPHS"]).settings, results_flush_s=0.2)
    picture, name = deploy(site, tmp_path), site.name
    assert site.fleet.json("model", "show", name)["manifest"]["task"]["preprocessing"]["filter"] == "opencv"
    site.fleet.cli("model", "report", name, "--sample", "100%")
    with Client(device.state) as client:
        wait_for(lambda: client.models()[name]["kernels"], "the kernels to pass their check")
        for given in (scene(), picture, str(picture), picture.read_bytes(), cv2.imencode(".jpg", scene())[1].tobytes()):
            assert found(client.predict(name, given)) == PATCHES
        for damaged in (picture.read_bytes()[:200], b"<html>"):
            with pytest.raises(BadInput, match=r"cannot be read as an image.*whole JPEG or PNG"):
                client.predict(name, damaged)

        def singles():
            client.predict(name, scene(2))
            bodies = site.fleet.get("results", device=device.id)
            return [b for b in bodies if b.get("predictions") and b["predictions"][0]["box"] == [80, 0, 160, 80]]

        assert list(wait_for(singles, "a result in the frame's own pixels")[0]["outputs"]) == ["output0"]
        wanted = client.predict(name, picture).to_dict()

    url = f"{device.view()['local_url']}/v2/models/{name}"
    for answer in (
        httpx.post(f"{url}/predict", content=picture.read_bytes()).json(),
        site.fleet.json("infer", device.id, name, picture),
    ):
        assert answer.items() >= wanted.items()
    assert len(httpx.post(f"{url}/predict?threshold=0.9", content=picture.read_bytes()).json()["predictions"]) == 1
    for path, body, status, remedy in [
        ("predict", b"--boundary\r\nContent-Disposition: form-data", 400, "--data-binary"),
        ("predict?threshold=high", picture.read_bytes(), 400, "threshold=0.5"),
        ("predict?conf=0.5", picture.read_bytes(), 400, "only one is threshold"),
        ("versions/9/predict", picture.read_bytes(), 404, "active version"),
    ]:
        response = httpx.post(f"{url}/{path}", content=body)
        assert (response.status_code, remedy in response.json()["error"]) == (status, True)

    def summarised():
        return (text := site.fleet.cli("results", "--device", device.id).stdout).count("before the engine") and text

    wait_for(summarised, "a summary")
    wait_for(lambda: any(r.get("classes", {}).get("red") for r in site.fleet.get("results", device=device.id)))


def test_a_device_whose_kernels_differ_uses_numpy_and_says_so(site, tmp_path):
    device = site.device(**SimulatedJetson(tmp_path, "8.6.1", driver=["-DWRONG_KERNELS"]).settings)
    deploy(site, tmp_path, "--filter", "pillow")
    finding = wait_for(lambda: [f for f in device.view()["findings"] if f["code"] == "no_kernels"])[0]
    assert "prepared with NumPy" in finding["cause"]
    with Client(device.state) as client:
        assert (found(client.predict(site.name, scene())), client.models()[site.name]["kernels"]) == (PATCHES, False)
