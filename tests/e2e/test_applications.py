"""The ways to a model other than the Python client: HTTP, a stable path with a hook, and jobs."""

import csv
import io
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from tritonclient.utils import InferenceServerException

from jetfleet_client import Client, InferenceError
from jetfleet_server.demo import examples
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.models import X


def colours(site, folder, labels="red\ngreen\nblue\n"):
    example = examples.generated(folder)
    example.labels.write_text(labels)
    site.deploy(example.model, "--task", "classification", "--labels", example.labels)
    return example


@pytest.mark.filterwarnings("ignore")
def test_tritonclient_works_unchanged_and_wrong_requests_are_explained(site, tmp_path):
    device, model, name = site.device(), models.embedding(tmp_path), site.name
    site.deploy(model, "--shape", "ids:1x1:1x8:1x16")
    url, arrays = device.view()["local_url"], models.embedding_inputs(5)
    expected = models.reference(model, arrays)

    def inputs(binary, **changes):
        for key, array in (arrays | changes).items():
            datatype = triton.np_to_triton_dtype(array.dtype)
            yield triton.InferInput(key, list(array.shape), datatype).set_data_from_numpy(array, binary)

    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready(name, "1")) == (True,) * 3
        assert (client.is_model_ready("other"), client.is_model_ready(name, "2")) == (False, False)
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        assert client.get_model_metadata(name)["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [1, -1]}
        assert client.get_model_repository_index() == [{"name": name, "version": "1", "state": "READY"}]
        mixed = [triton.InferRequestedOutput("shifted/out", False), triton.InferRequestedOutput("best", True)]
        for binary, options in [
            (True, {}),
            (False, {"outputs": mixed}),
            (True, {"request_compression_algorithm": "gzip"}),
        ]:
            answer = client.infer(name, list(inputs(binary)), request_id="7", **options)
            assert answer.get_response().items() >= {"model_version": "1", "id": "7"}.items()
            for output, array in expected.items():
                np.testing.assert_array_equal(answer.as_numpy(output), array, strict=True)
        with pytest.raises(InferenceServerException, match="'ids' must be int64, not int32"):
            client.infer(name, list(inputs(True, ids=np.int32(arrays["ids"]))))

    def refusal(body, **headers):
        response = httpx.post(f"{url}/v2/models/{name}/infer", content=body, headers=headers)
        return response.status_code, response.json()["error"]

    def listed(**changes):
        return json.dumps({"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]} | changes]})

    for body, complaint in [
        ("{", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (listed(data=[1, 2, 3]), "has 3 values"),
        (listed(data=[1, 2.5]), "not an array of INT64"),
        (listed(data=[[1], []]), "not an array of INT64"),
        (listed(datatype="BYTES"), "one of BOOL"),
        (listed(parameters={"binary_data_size": 16}), "needs 16 bytes"),
    ]:
        status, text = refusal(body)
        assert (status, complaint in text) == (400, True), text
    assert refusal(listed(), origin="https://example.org")[0] == refusal(listed(), host="example.org")[0] == 403


def test_a_stable_path_a_hook_that_can_refuse_and_build_only(site, tmp_path):
    (hook := tmp_path / "hook").write_text(
        f'#!/bin/sh\necho "$JETFLEET_VERSION $(head -1 "$JETFLEET_LABELS")" >>{tmp_path}/calls\n'
        f'[ "$JETFLEET_VERSION" = 1 ] || [ -e {tmp_path}/mended ] || {{ echo "pipeline refused it"; exit 3; }}\n'
    )
    hook.chmod(0o755)
    device = site.device(models={site.name: {"build_only": True, "hook": [hook]}})
    example, current = colours(site, tmp_path), device.state / "current" / site.name

    def shown():
        described = json.loads((current / "model.json").read_text())
        assert (current / "model.plan").samefile(device.state / "plans" / described["engine"] / "plan")
        return described["version"], (current / "labels.txt").read_text().split()[0]

    with pytest.raises(InferenceError, match="build-only"):
        device.infer(site.name, X)
    example.labels.write_text("rot\ngrün\nblau\n")
    second = site.push(example.model, "--task", "classification", "--labels", example.labels)
    assert (
        "ended with status 3. pipeline refused it" in site.roll_out(second, "--allow-interface-change", status=1).stderr
    )
    assert (shown(), site.serving()) == ((1, "red"), [1])
    (tmp_path / "mended").touch()
    site.roll_out(second, "--allow-interface-change")
    assert (shown(), len(list((device.state / "shown").iterdir()))) == ((2, "rot"), 1)
    assert (tmp_path / "calls").read_text().splitlines() == ["1 red", "2 rot", "1 red", "2 rot"]


def test_a_switch_that_cannot_be_recorded_takes_the_link_and_the_hook_back(site, tmp_path):
    device = site.device(models={site.name: {"hook": [hook := tmp_path / "hook"]}})
    hook.write_text(
        f'#!/bin/sh\necho "$JETFLEET_VERSION" >>{tmp_path}/calls\ncd {device.state}\n'
        '[ "$JETFLEET_VERSION" = 1 ] || { rm -f active.json; mkdir -p active.json; }\n'
    )
    hook.chmod(0o755)
    site.deploy(models.scaler(tmp_path, 2))
    site.fleet.cli("rollout", "start", site.push(models.scaler(tmp_path, 3)), *site.select)
    wait_for(lambda: (tmp_path / "calls").read_text().split()[:3] == ["1", "2", "1"], "the old version's hook")


@pytest.fixture
def camera():
    """Answers slowly with a green picture, to the right password."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.2)
            self.send_response_only(200 if self.headers.get("Authorization") == "Basic dTpzZWNyZXQ=" else 401)
            self.end_headers()
            Image.new("RGB", (8, 8), "green").save(buffer := io.BytesIO(), "PNG")
            self.wfile.write(buffer.getvalue())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"127.0.0.1:{server.server_port}/still"
        server.shutdown()


def test_jobs_run_from_a_folder_a_url_and_a_video_and_only_from_the_devices_own_sources(site, camera, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (32, 32))
    for blue_green_red in ((255, 0, 0), (0, 0, 255)):
        video.write(np.full((32, 32, 3), blue_green_red, np.uint8))
    video.release()
    urls = {"door": f"http://u:secret@{camera}", "locked": f"http://u:wrong-secret@{camera}"}
    fleet, device = (
        site.fleet,
        site.device(sources={"inbox": inbox, "clip": tmp_path / "clip.avi"} | urls, results_flush_s=0.2),
    )
    example = colours(site, tmp_path)

    def name(source):
        return f"{site.name}-{source}"

    def found(source):
        records = fleet.get("results", job=name(source), type="inference")
        return [(record.get("frame"), record["predictions"][0]["label"]) for record in records]

    def drop(picture, as_name):
        (inbox / as_name).write_bytes((example.samples / picture).read_bytes())
        os.utime(inbox / as_name, (1, 1))

    drop("blue.png", "first.png")
    fleet.cli("job", "add", name("inbox"), "--model", site.name, "--source", "inbox", "--every", "0.1s", *site.select)
    for source in ("clip", "door", "locked", "elsewhere"):
        job = {"name": name(source), "model": site.name, "source": source, "every_s": 0.05}
        fleet.post("jobs", job=job, select=[site.select[1]])
    wait_for(lambda: found("inbox") and found("door") and len(found("clip")) == 2)
    assert (found("door")[0], found("clip")) == ((None, "green"), [("frame 1", "blue"), ("frame 2", "red")])
    wait_for(lambda: any(record["skipped"] for record in fleet.get("results", job=name("door"), type="job")), "skips")
    wait_for(lambda: [job["state"] for job in device.view()["jobs"].values()].count("failing") == 2)
    listing = fleet.cli("job", "list").stdout
    assert all(text in listing for text in ("no source 'elsewhere'", "HTTP 401", "finished"))
    assert "secret" not in listing + device.log

    for source in ("clip", "door", "locked", "elsewhere"):
        fleet.http.delete(f"jobs/{name(source)}").raise_for_status()
    device.stop()
    drop("red.png", "second.png")
    device.start()
    wait_for(lambda: len(found("inbox")) > 1)
    assert found("inbox") == [("first.png", "blue"), ("second.png", "red")]


def test_a_job_on_a_raw_model_stores_its_values_up_to_a_limit(site, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    np.save(inbox / "a.npy", np.zeros((1, 3, 64, 64), np.float32))
    site.device(sources={"inbox": inbox}, results_flush_s=0.2)
    add = ("job", "add", site.name, "--model", site.name, "--source", "inbox", "--every", "1s", *site.select)
    site.push(models.answering(tmp_path, {"y": models.normal(1, 8193)}))
    assert "holds 8,192" in site.fleet.cli(*add, status=1).stderr
    site.deploy(models.answering(tmp_path, {"y": (embedding := models.normal(1, 8192))}))
    site.fleet.cli(*add)
    (result,) = wait_for(lambda: site.fleet.get("results", job=site.name, type="inference"))
    assert result["outputs"]["y"]["values"] == embedding.ravel().tolist()


def test_summaries_by_default_and_single_results_when_asked_for(site, tmp_path):
    fleet, device = site.fleet, site.device(results_flush_s=0.2)
    colours(site, tmp_path, "=cmd()\ngrün\nblue\n")

    def keep_asking(condition):
        with Client(device.state) as client:

            def ask():
                for channels in ([9, 0, 0], [0, 0.1, 0], [np.nan] * 3):
                    client.infer(
                        site.name, {"images": np.float32(channels).reshape(1, 3, 1, 1) * np.ones((32, 32), "f")}
                    )
                return condition()

            return wait_for(ask)

    summaries = keep_asking(
        lambda: [r for r in fleet.get("results", model=site.name) if "=cmd()" in r.get("classes", {})]
    )
    assert summaries[0].keys() >= {"device", "model", "version", "engine", "sequence", "time", "requests", "p99_ms"}
    assert fleet.get("results", model=site.name, type="inference") == []

    fleet.cli("model", "report", site.name, "--min-score", "0.9", *site.select)
    keep_asking(lambda: len(fleet.get("results", model=site.name, label="=cmd()", min_score=0.99)) > 3)
    assert fleet.get("results", model=site.name, label="grün") == []
    exported = fleet.cli(
        "results", "--model", site.name, "--type", "inference", "--since", "1h", "--format", "csv"
    ).stdout
    rows = list(csv.DictReader(io.StringIO(exported.removeprefix("\ufeff"))))
    assert {(row["device"], row["label"], row["version"]) for row in rows} == {(device.id, "'=cmd()", "1")}
    lines = fleet.cli("results", "--device", device.id, "--format", "jsonl").stdout.splitlines()
    assert {json.loads(line)["type"] for line in lines} == {"summary", "inference"}
    assert "=cmd() 1.00" in fleet.cli("results", "--model", site.name, "--type", "inference").stdout
