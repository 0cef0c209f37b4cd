"""Shapes, samples and tasks, as a push settles them."""

import re
import shlex

import numpy as np
import onnx
import pytest
from PIL import Image

from jetfleet_client.vision.geometry import place
from jetfleet_client.vision.tasks import decode_picture
from jetfleet_protocol.capabilities import needs_of
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.samples import read_samples
from jetfleet_protocol.tensors import read_series
from jetfleet_server.modelfiles.shapes import from_trtexec
from jetfleet_server.modelfiles.tolerances import weakness
from jetfleet_server.rollouts.rules.interfaces import differences
from tests.support import detectors, models
from tests.support.intake import Pushed
from tests.support.pretrained import photo


def refusal(model, **flags):
    with pytest.raises(JetfleetError) as caught:
        Pushed(model, **flags)
    assert caught.value.remedy
    return str(caught.value)


def relu(folder, shape=("batch", 3, "height", "width"), name="in/put:0"):
    return models.save(folder, [models.node("Relu", [name], ["y"])], {name: list(shape)}, {"y": list(shape)})


def ranges(pushed):
    return [[tuple(r.model_dump().values()) for r in profile.values()] for profile in pushed.manifest.recipe.profiles]


def test_a_dynamic_batch_is_1_or_up_to_the_largest(tmp_path):
    assert ranges(Pushed(models.scaler(tmp_path))) == [[((1, 4), (1, 4), (1, 4))]]
    assert ranges(Pushed(models.scaler(tmp_path), max_batch=8)) == [[((1, 4), (8, 4), (8, 4))]]


@pytest.mark.parametrize("shape", [("batch", 3, "height", "width"), (None, 3, None, None)])
def test_other_dimensions_are_asked_for_with_a_flag_that_works(shape, tmp_path):
    model = relu(tmp_path, shape)
    words = shlex.split(refusal(model).partition("Add --samples, or")[2])
    assert words[0] == "--shape"
    assert ranges(Pushed(model, shape=[words[1]])) == [[((1, 3, 224, 224),) * 3]]


def test_other_dimensions_span_the_samples(tmp_path):
    (folder := tmp_path / "samples").mkdir()
    for size in ((8, 30), (16, 20), (24, 10)):
        np.save(folder / f"{size[0]}.npy", models.normal(1, 3, *size))
    assert ranges(Pushed(relu(tmp_path), samples=folder)) == [[((1, 3, 8, 10), (1, 3, 16, 20), (1, 3, 24, 30))]]


def test_every_spelling_of_a_range_makes_the_same_version(tmp_path):
    model, ends = relu(tmp_path), ("1x3x8x8", "2x3x16x16", "4x3x32x32")
    spellings = [
        [":".join(["in/put:0", *ends])],
        [",".join(["in/put:0", *ends])],
        from_trtexec(*(f"'in/put:0':{end}" for end in ends)),
    ]
    digests = {Pushed(model, shape=flags).manifest.digest for flags in spellings}
    assert digests == {Pushed(model, shape=spellings[0], precision="fp32", task="raw").manifest.digest}
    assert Pushed(model, shape=spellings[0], tolerance=["0.01"]).manifest.digest not in digests


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("input:1x3x8x8", "no input 'input'; its inputs are in/put:0"),
        ("in/put:0:4x3x8x8:2x3x8x8:1x3x8x8", "has min 4, opt 2 and max 1"),
        ("in/put:0:1x1x8x8", "dimension 1 is fixed at 3"),
        ("in/put:0:3x8x8", "with 4 dimensions"),
        ("in/put:0:-1x3x8x8", "cannot be read"),
    ],
)
def test_wrong_ranges_are_explained(flag, complaint, tmp_path):
    assert complaint in refusal(relu(tmp_path), shape=[flag])


def test_a_range_on_a_fixed_input_and_half_of_trtexecs_flags_are_explained(tmp_path):
    assert "export the model with that axis dynamic" in refusal(relu(tmp_path, (1, 4), "x"), shape=["x:1x4:2x4:4x4"])
    with pytest.raises(JetfleetError, match="'b' is not in all of"):
        from_trtexec("a:1x4", "a:2x4,b:2x4", "a:4x4,b:4x4")


def test_a_plugin_model_asks_for_expected_outputs_and_takes_them(tmp_path):
    model, samples = models.invented_operator(tmp_path), models.npz(tmp_path, x=models.normal(3, 4))
    message = refusal(model, samples=samples)
    assert "no Frobnicate (node 'odd_one')" in message
    assert "--expected" in message
    pushed = Pushed(model, samples=samples, expected=models.npz(tmp_path, y=np.ones((3, 4))))
    assert [answer["y"].tolist() for answer in read_series(pushed.path(pushed.manifest.proof.expected))] == [
        [[1] * 4]
    ] * 3


def test_made_up_integers_are_valid_indices_and_the_push_says_what_they_miss(tmp_path):
    pushed = Pushed(models.embedding(tmp_path), shape=["ids:1x8"])
    assert not pushed.manifest.proof.real
    assert "misses FP16 overflow" in pushed.warnings


@pytest.mark.parametrize("family", detectors.OUTPUTS)
def test_outputs_fit_their_own_task_and_any_other_is_told_which(family, tmp_path):
    model = models.answering(tmp_path, detectors.OUTPUTS[family])
    assert Pushed(model, task=family, labels=detectors.LABELS).manifest.task.kind == family
    for other in {*detectors.OUTPUTS, "classification"} - {family}:
        assert f"They have the form of {family}. Name" in refusal(model, task=other)
    assert "There are 2 labels" in refusal(model, task=family, labels=detectors.LABELS[:2])


def test_a_yolo_parser_in_deepstream_is_settled_by_the_outputs_or_refused(tmp_path):
    (config := tmp_path / "pgie.txt").write_text("[property]\nparse-bbox-func-name=NvDsInferParseYolo\n")
    yolo, detectnet = (models.answering(tmp_path, detectors.OUTPUTS[name]) for name in ("yolov8", "detectnet-v2"))
    assert Pushed(yolo, deepstream_config=config).manifest.task.kind == "yolov8"
    assert "the form of detectnet-v2. Name" in refusal(detectnet, deepstream_config=config)


@pytest.mark.parametrize(
    ("lines", "boxes"),
    [
        ("", {0: (80, 200, 240, 400), 2: (320, 240, 600, 440)}),
        ("filter-out-class-ids=1;2;", {0: (80, 200, 240, 400)}),
        ("[class-attrs-all]\ndetected-min-w=161", {2: (320, 240, 600, 440)}),
        ("[class-attrs-all]\ndetected-min-h=201\n[class-attrs-0]\ndetected-min-h=0", {0: (80, 200, 240, 400)}),
        ("[class-attrs-all]\ndetected-max-w=200\n[class-attrs-2]\ndetected-max-h=900", {0: (80, 200, 240, 400)}),
        ("[class-attrs-all]\nroi-top-offset=220", {2: (320, 240, 600, 440)}),
        ("[class-attrs-all]\nroi-bottom-offset=220", {0: (80, 200, 240, 400)}),
        (
            "crop-objects-to-roi-boundary=1\n[class-attrs-all]\nroi-top-offset=220\nroi-bottom-offset=220",
            {0: (80, 220, 240, 400), 2: (320, 240, 600, 420)},
        ),
    ],
)
def test_deepstreams_filters_apply_in_the_pictures_pixels(lines, boxes, tmp_path):
    (config := tmp_path / "pgie.txt").write_text(f"[property]\nparse-bbox-func-name=NvDsInferParseYolo\n{lines}\n")
    outputs = detectors.OUTPUTS["yolov8"]
    manifest = Pushed(models.answering(tmp_path, outputs), deepstream_config=config).manifest
    found = decode_picture(manifest.task.plain(), outputs, place((640, 640), manifest.task.preprocessing))
    assert {prediction["index"]: tuple(prediction["box"]) for prediction in found.predictions(())} == boxes
    assert ("box_limits" in needs_of(manifest)) == ("class-attrs" in lines)


def test_a_check_that_cannot_prove_its_precision_is_weak(tmp_path):
    def weak(model, **flags):
        return str(weakness(Pushed(model, **flags).manifest))

    raw, samples = models.scaler(tmp_path), models.npz(tmp_path, **models.X)
    assert "smoke_only" in weak(raw, precision="fp16")
    assert "smoke_only" in weak(models.quantised(tmp_path))
    assert "--tolerance" in weak(raw, precision="int8", samples=samples)
    for flags in ({}, {"precision": "fp16", "samples": samples}):
        assert weak(raw, **flags) == "None"
    assert weak(raw, precision="int8", samples=samples, tolerance="0.05") == "None"

    pictures = {"samples": models.npz(tmp_path, images=models.normal(1, 3, 64, 64)), "precision": "int8"}
    detector = models.answering(tmp_path, detectors.OUTPUTS["yolov8"])
    assert weak(detector, task="yolov8", **pictures) == "None"
    assert "finds something" in weak(detector, task="yolov8", threshold=0.95, **pictures)


def test_labels_come_from_a_yolo_export_itself(tmp_path):
    model = onnx.load(path := models.answering(tmp_path, detectors.OUTPUTS["yolov8"]))
    onnx.helper.set_model_props(model, {"names": repr(dict(enumerate(detectors.LABELS)))})
    onnx.save(model, path)
    assert Pushed(path, task="yolo").labels == list(detectors.LABELS)


def test_preprocessing_follows_the_input_and_never_mixes_in_imagenets_numbers(tmp_path):
    def settled(shape, dtype="float32", **flags):
        model = models.answering(tmp_path, {"p": np.float32([[0.2, 0.8]])}, shape, dtype)
        return Pushed(model, task="classification", **flags).manifest.task.preprocessing.model_dump()

    assert settled((1, 20, 30, 3), "uint8").items() >= {"layout": "nhwc", "width": 30, "scale": 1, "std": (1,)}.items()
    assert settled((1, 1, 28, 28))["color"] == "grey"
    usual = settled((1, 3, 8, 8))
    assert (usual["resize"], usual["mean"]) == ("crop", (0.485, 0.456, 0.406))
    assert settled((1, 3, 8, 8), mean="0.5", std="0.5").items() >= {"scale": 1 / 255, "std": (0.5,)}.items()
    for partial in ({"mean": "0.5"}, {"std": "0.5"}, {"scale": "1/255", "mean": "0"}, {"scale": "1/255"}):
        with pytest.raises(JetfleetError, match="only some of scale, mean and std") as refused:
            settled((1, 3, 8, 8), **partial)
    forms = re.findall(r"--scale (\S+) --mean (\S+) --std (\S+)", str(refused.value))
    kept, dropped = (settled((1, 3, 8, 8), scale=scale, mean=mean, std=std) for scale, mean, std in forms)
    assert (kept, dropped["mean"], dropped["std"]) == (usual, (0,), (1,))
    assert settled(("n", "c", "h", "w"), size="40x24").items() >= {"layout": "nchw", "height": 24}.items()
    for shape, flags, complaint in [
        (("n", 3, "h", "w"), {}, "Add --size 224x224"),
        ((1, 3, 24, 40), {"size": "24x40"}, "width by height"),
        ((1, 3, 8, 8), {"mean": "123,116,103"}, "--scale 1 if"),
        ((1, 3, 8, 8), {"color": "grey"}, "has 3 channels"),
    ]:
        with pytest.raises(JetfleetError, match=complaint):
            settled(shape, **flags)


def test_pictures_travel_as_bytes_and_become_the_servers_very_tensors(tmp_path):
    flags = {"size": "96x64", "resize": "letterbox", "mean": "0.4,0.5,0.6", "std": "0.2", "color": "bgr"}
    model = models.save(
        tmp_path, [models.node("Identity", ["x"], ["y"])], {"x": [2, 3, "h", "w"]}, {"y": [2, 3, "h", "w"]}
    )
    pushed = Pushed(model, samples=photo("coffee.png"), **flags)
    proof = pushed.manifest.proof
    [sample], [expected] = (
        read_samples(pushed.path(proof.samples), pushed.manifest),
        read_series(pushed.path(proof.expected)),
    )
    np.testing.assert_array_equal(sample["x"], expected["y"], strict=True)
    assert next(read_series(pushed.path(proof.samples)))["x"].dtype == np.uint8


def test_samples_in_which_nothing_is_found_prove_nothing_about_ranked_outputs(tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "dark.png")
    model = models.answering(tmp_path, {"output0": np.zeros((1, 30, 6), np.float32)})
    pushed = Pushed(model, task="yolo-e2e", samples=tmp_path / "dark.png")
    assert not pushed.manifest.proof.real
    assert "finds nothing in any sample" in pushed.warnings


def test_ranked_raw_outputs_are_warned_about_until_they_are_skipped(tmp_path):
    nodes = [models.node("TopK", ["x", "k"], ["best", "where"]), models.node("Relu", ["x"], ["y"])]
    outputs = {"where": ("int64", [1, 2]), "y": [1, 4]}
    model = models.save(tmp_path, nodes, {"x": [1, 4]}, outputs, {"k": np.int64([2])})
    assert "--tolerance where=skip" in Pushed(model).warnings
    assert "ordered by score" not in Pushed(model, tolerance=["where=skip"]).warnings


def test_tolerances_override_by_output_and_by_kind(tmp_path):
    model = models.answering(tmp_path, detectors.OUTPUTS["yolov8"])

    def limits(*flags):
        comparators = Pushed(model, task="yolov8", tolerance=flags).manifest.proof.comparators
        return {c.title: (c.median, c.limit) for c in comparators}

    assert limits("15%") == {"output0": (0.15, 0.15), "output0 by channel": (0.15, 0.25), "detections": (None, 0.05)}
    assert limits("channels=0.01:0.02", "detections=0")["output0 by channel"] == (0.01, 0.02)
    assert limits("output0=skip", "detections=0.3") == {"detections": (None, 0.3)}
    for flags, complaint in [(["y=0.1"], "not compared"), (["5"], "below 1"), (["0,05"], "cannot be read")]:
        assert complaint in refusal(model, tolerance=flags)
    assert "nothing would be proved" in refusal(model, tolerance=["skip"])


def test_what_an_application_would_notice(tmp_path):
    def between(old, new, labels=((), ())):
        return differences(old.manifest, new.manifest, *labels)

    first, wider = Pushed(models.scaler(tmp_path)), Pushed(models.scaler(tmp_path, 3), max_batch=4)
    assert between(first, wider) == []
    assert between(wider, first) == ["it no longer takes 'x' as 4x4"]
    assert between(first, first, (["cat", "dog"], ["cat", "fox"])) == ["label 1 was 'dog' and is 'fox'"]
    assert between(first, Pushed(relu(tmp_path, ("n", 5), "z"))) == [
        "input 'x' is gone",
        "input 'z' is new",
        "output 'y' was float32 ?x4 and is float32 ?x5",
    ]


def test_forgetting_the_task_or_changing_the_colour_order_is_noticed_too(tmp_path):
    model = models.answering(tmp_path, detectors.OUTPUTS["yolov8"])
    raw, rgb, bgr = (
        Pushed(model, **flags).manifest for flags in ({}, {"task": "yolo"}, {"task": "yolo", "color": "bgr"})
    )
    assert differences(raw, rgb, (), ()) == []
    assert differences(rgb, raw, (), ()) == ["its task was yolov8 and is raw", "it no longer takes pictures"]
    assert differences(rgb, bgr, (), ()) == ["its input's color was rgb and is bgr"]


def test_dimensions_of_one_name_share_a_range(tmp_path):
    shapes = {"ids": ["batch", "length"], "mask": ["batch", "length"]}
    model = models.save(tmp_path, [models.node("Mul", list(shapes), ["y"])], shapes, {"y": shapes["ids"]})
    pushed = Pushed(model, shape=["ids:1x1:1x8:2x16"], max_batch=4)
    assert ranges(pushed) == [[((1, 1), (1, 8), (2, 16))] * 2]
    assert "The largest batch is 2, not 4" in pushed.warnings


@pytest.mark.parametrize(
    ("last", "width", "activation"), [("Abs", 1, "sigmoid"), ("Abs", 3, "softmax"), ("Sigmoid", 3, "none")]
)
def test_logits_are_told_by_the_graph_even_when_they_lie_between_0_and_1(last, width, activation, tmp_path):
    model = models.save(tmp_path, [models.node(last, ["x"], ["y"])], {"x": [1, width]}, {"y": [1, width]})
    assert Pushed(model, task="classification").manifest.task.decoding.activation == activation


def test_look_alikes_that_would_be_decoded_wrongly_are_refused(tmp_path):
    normalised = detectors.OUTPUTS["yolov8"]["output0"] / np.float32([64] * 4 + [1] * 3)[:, None]
    assert "not from 0 to 1" in refusal(models.answering(tmp_path, {"o": normalised}), task="yolov8")
    sigmoid_detr = detectors.OUTPUTS["detr"] | {"logits": np.full((1, 10, 80), -4, np.float32)}
    assert "RT-DETR" in refusal(models.answering(tmp_path, sigmoid_detr), task="detr")


def test_a_reference_of_nan_and_a_malformed_node_are_refused(tmp_path):
    assert "'y' is not a number" in refusal(models.answering(tmp_path, {"y": np.float32([[1, np.nan]])}))
    assert "not valid ONNX" in refusal(
        models.save(tmp_path, [models.node("Pow", ["x"], ["y"])], {"x": [4]}, {"y": [4]})
    )


def test_a_dataset_folder_gives_its_pictures(tmp_path):
    for name in ("cat/1.png", "dog/1.png", "__MACOSX/dog/._1.png"):
        (path := tmp_path / "set" / name).parent.mkdir(parents=True)
        Image.new("RGB", (9, 9)).save(path)
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.1 0.1")
    model = models.answering(tmp_path, detectors.OUTPUTS["yolov8"])
    assert Pushed(model, task="yolov8", samples=tmp_path / "set").manifest.proof.count == 2
