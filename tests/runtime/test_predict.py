"""`predict` against a real serving process: with NumPy, and with the kernels' own source run on the CPU."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from jetfleet_client import BadInput, Client, InferenceError, UnknownModel
from jetfleet_client.channel import pack
from jetfleet_client.connection import Connection
from jetfleet_client.locations import control_socket, inference_socket
from jetfleet_client.predictor import BEFORE_INPUTS
from jetfleet_protocol.manifest import Decoding, Preprocessing, Task
from tests.support import detectors, frames, models
from tests.support.frames import PATCHES, found, scene, serve, spotter
from tests.support.interpreters import SimulatedJetson
from tests.support.needs import ROOT, other_python
from tests.support.serving import Served

WAYS = {"numpy": None, "kernels": (), "graphs": ("-DGRAPHS",)}


@pytest.fixture(scope="module", params=[pytest.param(way, marks=pytest.mark.xdist_group(way)) for way in WAYS])
def served(request, tmp_path_factory):
    folder, driver = tmp_path_factory.mktemp("served"), WAYS[request.param]
    python = sys.executable if driver is None else SimulatedJetson(folder, "8.6.1", driver=driver).python
    with Served(folder / "state", python, "onnxruntime" if driver is None else "tensorrt") as running:
        assert driver is None or running.check_kernels() is None
        running.small, running.large = (running.build(spotter(folder, side)) for side in (64, 128))
        serve(running, "m", running.small)
        running.has_kernels = running.client.models()["m"]["kernels"]
        assert running.has_kernels == (driver is not None)
        yield running


def test_every_colour_order_size_and_stride_gives_the_same_boxes(served):
    frames.check_colours_and_strides(served.client, "m")


def test_more_candidates_than_the_first_copy_holds_all_arrive(served, tmp_path):
    serve(served, "crowded", served.build(spotter(tmp_path, 256)))
    frames.check_every_cell_is_a_candidate(served.client, "crowded", 256)


def test_each_answer_is_by_the_settings_of_its_own_version_across_swaps(served):
    frames.check_swaps_under_load(served, served.small, served.large, 6)


@pytest.mark.parametrize("kind", [*detectors.OUTPUTS, "yolo-seg", "yolo-pose", "yolox", "yolov7-e2e", "boxes"])
def test_every_family_of_detector(served, kind, tmp_path):
    task = frames.task(threshold=0.25).model_copy(update={"kind": kind})
    entry = served.for_pictures(
        served.build(models.answering(tmp_path, detectors.EVERY_FAMILY[kind])), task, detectors.LABELS
    )
    served.switch("family", entry, {})
    for _ in range(3):
        answer = served.client.predict("family", np.zeros((320, 640, 3), np.uint8))
        assert found(answer) == {"person": (80, 40, 240, 240), "car": (320, 80, 600, 280)}
        assert kind != "yolo-seg" or answer.masks.sum(axis=(1, 2)).tolist() == [80 * 200, 280 * 200]


def test_a_mask_input_is_ones_also_after_a_request_with_tensors(served, tmp_path):
    nodes = [
        models.node("Cast", ["mask"], ["ones"], to=1),
        models.node("ReduceMean", ["ones"], ["share"], keepdims=0),
        models.node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0),
        models.node("Mul", ["means", "share"], ["y"]),
    ]
    model = models.save(tmp_path, nodes, {"images": [1, 3, 8, 8], "mask": ("int64", [1, 8, 8])}, {"y": [1, 3]})
    task = Task(
        kind="classification", preprocessing=Preprocessing(width=8, height=8, scale=1 / 255), decoding=Decoding()
    )
    zeros = {"images": np.zeros((1, 3, 8, 8), "f"), "mask": np.zeros((1, 8, 8), np.int64)}
    served.switch("masked", served.for_pictures(served.build(model), task, frames.LABELS), zeros)
    for _ in range(3):
        answer = served.client.predict("masked", np.full((5, 9, 3), (255, 0, 51), np.uint8))
        assert (answer.labels, answer.boxes, answer.scores.tolist()) == (
            ["blue", "red", "green"],
            None,
            pytest.approx([1, 0.2, 0]),
        )
        assert served.client.infer("masked", zeros)["y"].max() == 0


def test_nan_in_a_row_that_is_no_candidate_is_still_an_error(served, tmp_path):
    nodes = [
        models.node("ReduceMax", ["images"], ["brightest"], keepdims=0),
        models.node("Sub", ["limit", "brightest"], ["room"]),
        models.node("Sqrt", ["room"], ["root"]),
        models.node("Mul", ["root", "zero"], ["nothing"]),
        models.node("Add", ["rows", "nothing"], ["output0"]),
    ]
    rows = detectors.OUTPUTS["yolov8"]["output0"]
    limit = np.full(rows.shape, 2, "f")
    limit[0, 1, -1] = 0.9
    weights = {"rows": rows, "limit": limit, "zero": np.float32(0)}
    serve(
        served,
        "nan",
        served.build(models.save(tmp_path, nodes, {"images": [1, 3, 64, 64]}, {"output0": list(rows.shape)}, weights)),
    )
    for _ in range(3):
        assert len(served.client.predict("nan", scene() // 2)) == 2
    with pytest.raises(InferenceError, match="NaN or infinity in output 'output0'"):
        served.client.predict("nan", scene())


def test_a_frame_session_copies_nothing_and_its_answers_last(served):
    with served.client.frame_session("m", 1920, 960) as session:
        session.frame[...] = scene(6)
        first = [session.predict() for _ in range(3)][-1]
        session.frame[:, :960] = 0
        tracemalloc.start()
        second = session.predict()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with pytest.raises(AttributeError):
            session.frame = scene(6)
    assert (found(first, 6), second.labels) == (PATCHES, ["blue"])
    assert peak < (30_000 if served.has_kernels else session.frame.nbytes / 10)


def test_an_answer_converts_and_draws_itself(served):
    answer, frame = served.client.predict("m", scene()), scene()
    assert json.loads(json.dumps(answer.to_dict())) == {
        "model": "m",
        "version": 1,
        "predictions": [
            {"index": 0, "label": "red", "score": 0.9804, "box": [40, 0, 80, 40]},
            {"index": 2, "label": "blue", "score": 0.8235, "box": [200, 80, 240, 120]},
        ],
    }
    assert (answer.masks, answer.keypoints, answer.corners) == (None,) * 3
    drawn = answer.draw(frame)
    assert (drawn[120, 220].any(), drawn[100, 220].tolist(), np.array_equal(frame, scene())) == (
        True,
        [210, 0, 0],
        True,
    )
    np.testing.assert_array_equal(answer.draw(frame[..., ::-1], "rgb"), drawn[..., ::-1])
    assert answer.draw(frames.nv12(frame), "nv12").shape == frame.shape


def test_the_time_around_the_engine_is_counted(served):
    serve(served, "timed", served.small)
    answers = [served.client.predict("timed", scene()) for _ in range(21)]
    with Connection(control_socket(str(served.folder)), 30) as control:
        usage = next(each for each in control.call({"op": "usage"})[0]["usage"] if each["model"] == "timed")
    assert usage["requests"] == 21
    assert usage["before_ms"] == pytest.approx(np.median([a.before_ms for a in answers]), abs=0.001)
    assert usage["after_ms"] == pytest.approx(np.median([a.after_ms for a in answers[:-1]]), abs=0.001)
    assert served.client.models()["timed"]["latency_ms"] == usage["p50_ms"]


def test_bad_input_is_refused_with_its_remedy(served, tmp_path):
    served.switch("raw", served.small, {})
    for frame, options, remedy in [
        (None, {}, "camera's read"),
        (np.zeros((0, 0, 3), np.uint8), {}, "empty"),
        (np.array([]), {}, "empty"),
        (scene() / 255, {}, "float64.*as uint8"),
        (scene().transpose(2, 0, 1), {}, r"transpose\(1, 2, 0\)"),
        (scene()[None], {}, "no batch"),
        (scene()[..., 0], {}, '"grey" or "nv12"'),
        (scene(), {"color": "nv12"}, '"bgr" or "rgb"'),
        (scene()[:100, :, 0], {"color": "nv12"}, "both planes"),
        (np.broadcast_to(np.uint8(0), (9000, 9000, 3)), {}, "Scale it down"),
        (scene(), {"color": "yuv"}, "one of bgr, rgb"),
        (scene(), {"threshold": 50}, "from 0 to 1"),
        (scene(), {"threshold": float("nan")}, "from 0 to 1"),
        (Image.new("RGB", (9, 9)), {}, "np.asarray"),
        (b"", {}, "empty"),
        (tmp_path / "none.jpg", {}, "No such file"),
    ]:
        with pytest.raises(BadInput, match=remedy):
            served.client.predict("m", frame, **options)
    with pytest.raises(BadInput, match=r"raw:1 has no task.*--task"):
        served.client.predict("raw", scene())
    with pytest.raises(UnknownModel):
        served.client.predict("other", scene())
    for size, color, remedy in [((640.0, 480.0), "bgr", "int"), ((0, 4), "bgr", "empty"), ((5, 4), "nv12", "even")]:
        with pytest.raises(BadInput, match=remedy):
            served.client.frame_session("m", *size, color)


def test_a_client_refuses_a_setting_from_a_later_release(served):
    entry = served.for_pictures(served.small, frames.task())
    entry["task"]["preprocessing"]["gamma"] = 2.2
    served.switch("later", entry, {})
    with pytest.raises(InferenceError, match="does not know"):
        served.client.predict("later", scene())


def test_a_request_that_lies_about_its_frame_or_table_reaches_no_kernel(served):
    with Connection(inference_socket(str(served.folder)), 30) as connection:
        token = connection.call({"op": "settings", "model": "m"})[0]["token"]
        header = {
            "op": "predict",
            "model": "m",
            "token": token,
            "size": (4, 4),
            "threshold": None,
            "color": "bgr",
            "table": None,
        }

        def ask(shape=(4, 4, 3), dtype="uint8", **changes):
            connection.room_for(layout := [*BEFORE_INPUTS, ("images", dtype, shape)])
            return list(connection.exchange(pack(header | changes, layout))[0].tensors)

        for lie in (
            {"color": "bgra"},
            {"color": "nv12"},
            {"dtype": "int16"},
            {"size": 1},
            {"table": [1]},
            {"threshold": "x"},
        ):
            with pytest.raises(BadInput):
                ask(**lie)
        for table in (
            ["output0", True, 4, 8, False],
            ["output0", True, 0, 7, True],
            ["x", True, 4, 7, False],
        ) * served.has_kernels:
            assert ask(table=table) == ["output0"]


def test_memory_stays_flat_while_sizes_change(served):
    with Client(served.folder) as client:
        client.predict("m", scene())
        client.predict("m", scene())
        before = served.holdings()
        for width in range(1, 320, 2):
            client.predict("m", scene()[:, :width])
        assert all(now <= then for now, then in zip(served.holdings(), before, strict=True))


def test_predict_needs_only_python_3_6_and_numpy(served, tmp_path):
    np.save(tmp_path / "frame.npy", frames.nv12(scene()))
    program = (
        "import sys, numpy, jetfleet_client as j; c = j.Client(sys.argv[1])\n"
        "for _ in range(3): a = c.predict('m', numpy.load(sys.argv[2]), 'nv12')\n"
        "print(a.labels, a.boxes.tolist(), 'PIL' in sys.modules)"
    )
    command = [other_python("3.6"), "-c", program, served.folder, tmp_path / "frame.npy"]
    printed = subprocess.check_output(command, env={"PYTHONPATH": ROOT / "agent"}, text=True)
    assert printed == f"{list(PATCHES)} {np.float64(list(PATCHES.values())).tolist()} False\n"
