"""Exports as they come: their metadata, the task that their outputs fit, and settings from an earlier version."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from jetfleet_client.answer import decode
from jetfleet_client.vision.geometry import place
from jetfleet_client.vision.preprocessing import feed, normalise, to_pixels
from jetfleet_protocol.capabilities import needs_of
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.tensors import read_series
from tests.support import models
from tests.support.detectors import BACKGROUND_FIRST, EVERY_FAMILY, LABELS, MORE_OUTPUTS
from tests.support.intake import Pushed


def noted(model, **entries):
    onnx.helper.set_model_props(graph := onnx.load(model), {key: str(value) for key, value in entries.items()})
    onnx.save(graph, model)
    return model


def ultralytics(model, task, names=LABELS, imgsz=(64, 64), **more):
    return noted(model, author="Ultralytics", task=task, names=dict(enumerate(names)), imgsz=list(imgsz), **more)


def photo(folder, columns=((90, 120, 30),), size=(128, 64)):
    row = np.resize(np.uint8(columns), (size[0], 3))
    Image.fromarray(np.tile(row, (size[1], 1, 1))).save(path := folder / "photo.png")
    return path


def predicted(pushed, model, picture):
    task, rgb = pushed.manifest.task.plain(), np.asarray(Image.open(picture))
    values = normalise(to_pixels(rgb, "rgb", task.preprocessing), task.preprocessing, "float32")
    outputs = models.reference(model, feed(values, pushed.manifest.picture_inputs, task.preprocessing))
    found = decode(task, outputs, (), place(rgb.shape[1::-1], task.preprocessing))[0]
    return found.predictions(pushed.labels if pushed.manifest.task.labels else ())


def classifier(folder, side=32, **heads):
    """Each output is the softmax of the channels' means times a matrix."""
    nodes = [models.node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0)]
    for name in heads:
        nodes += [
            models.node("MatMul", ["means", f"{name}.w"], [f"{name}.z"]),
            models.node("Softmax", [f"{name}.z"], [name]),
        ]
    outputs, weights = (
        {n: [1, w.shape[1]] for n, w in heads.items()},
        {f"{n}.w": np.float32(w) for n, w in heads.items()},
    )
    return models.save(folder, nodes, {"images": [1, 3, side, side]}, outputs, weights)


@pytest.mark.parametrize("kind", MORE_OUTPUTS)
def test_each_family_is_pushed_by_its_name_and_needs_an_agent_that_has_it(kind, tmp_path):
    pushed = Pushed(models.answering(tmp_path, MORE_OUTPUTS[kind]), task=kind, labels=LABELS, samples=photo(tmp_path))
    assert (pushed.manifest.task.kind, pushed.manifest.proof.real, pushed.warnings) == (kind, True, "")
    assert f"task:{kind}" in needs_of(pushed.manifest)
    assert Pushed(None, base=pushed, scratch=tmp_path).manifest.digest == pushed.manifest.digest


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("detect", "yolov8"),
        ("detect", "yolo-e2e"),
        ("detect", "rt-detr-ultralytics"),
        ("segment", "yolo-seg"),
        ("segment", "yolo-seg-e2e"),
        ("pose", "yolo-pose"),
        ("pose", "yolo-pose-e2e"),
        ("obb", "yolo-obb"),
        ("obb", "yolo-obb-e2e"),
    ],
)
def test_an_ultralytics_export_needs_no_flag(task, kind, tmp_path):
    pushed = Pushed(ultralytics(models.answering(tmp_path, EVERY_FAMILY[kind]), task))
    resize = "stretch" if "detr" in kind else "letterbox"
    assert (pushed.manifest.task.kind, pushed.manifest.task.preprocessing.resize) == (kind, resize)
    assert (pushed.labels, pushed.sources) == (list(LABELS), {"the model's metadata": ["labels", "task"]})


def test_with_no_metadata_a_model_stays_raw_and_a_flag_wins_over_metadata(tmp_path):
    assert Pushed(models.answering(tmp_path, EVERY_FAMILY["yolov8"])).manifest.task.kind == "raw"
    model = ultralytics(models.answering(tmp_path, EVERY_FAMILY["yolov8"]), "detect")
    assert Pushed(model, task="raw").manifest.task.model_dump(exclude_defaults=True) == {}
    pushed = Pushed(model, labels=("a", "b", "c"), resize="stretch")
    assert (pushed.labels, pushed.manifest.task.preprocessing.resize) == (["a", "b", "c"], "stretch")
    for task, warning in (("segment", "It stays raw"), ("depth", "'depth', which is not decoded")):
        pushed = Pushed(ultralytics(model, task))
        assert (pushed.manifest.task.kind, warning in pushed.warnings) == ("raw", True)


def test_the_size_of_a_dynamic_export_and_its_keypoints_come_from_the_metadata(tmp_path):
    outputs = {"output0": EVERY_FAMILY["yolo-pose"]["output0"][:, : 7 + 10]}
    model = ultralytics(
        models.answering(tmp_path, outputs, ("n", 3, "h", "w")), "pose", imgsz=(48, 96), kpt_shape=[5, 2]
    )
    task = (pushed := Pushed(model)).manifest.task
    assert (task.preprocessing.width, task.preprocessing.height, task.decoding.keypoints) == (96, 48, (5, 2))
    assert {"size", "keypoints"} <= set(pushed.sources["the model's metadata"])
    assert Pushed(model, shape=["images:1x3x32x64"]).manifest.task.preprocessing.width == 64


@pytest.mark.parametrize("flags", [{}, {"task": "classification"}])
def test_an_ultralytics_classifier_sees_the_centre_from_0_to_1(flags, tmp_path):
    model = ultralytics(classifier(tmp_path, output0=3 * np.eye(3)), "classify", ("red", "green", "blue"), (32, 32))
    picture = photo(tmp_path, [(255, 0, 0)] * 16 + [(0, 51, 204)] * 32 + [(255, 0, 0)] * 16, (64, 32))
    best = predicted(Pushed(model, **flags), model, picture)[0]
    assert (best["label"], best["score"]) == (
        "blue",
        pytest.approx(np.exp(2.4) / np.exp([0, 0.6, 2.4]).sum(), abs=1e-3),
    )


def test_an_angle_is_never_read_as_a_class(tmp_path):
    outputs = {"output0": EVERY_FAMILY["yolo-obb"]["output0"].copy()}
    outputs["output0"][0, -1] = 0.7
    assert Pushed(models.answering(tmp_path, outputs), task="yolo").manifest.task.kind == "yolo-obb"
    with pytest.raises(JetfleetError, match="4 labels"):
        Pushed(ultralytics(models.answering(tmp_path, outputs), "obb"), task="yolo", labels=(*LABELS, "more"))


def test_undecoded_yolox_is_found_and_prepared_as_yolox_and_is_never_read_as_yolov5(tmp_path):
    model, picture = models.answering(tmp_path, EVERY_FAMILY["yolox"]), photo(tmp_path, size=(128, 96))
    pushed = Pushed(model, task="yolo", samples=picture)
    settings = pushed.manifest.task.preprocessing
    assert (pushed.manifest.task.kind, settings.color, settings.scale, settings.resize) == (
        "yolox",
        "bgr",
        1,
        "letterbox-corner",
    )
    assert next(read_series(pushed.path(pushed.manifest.proof.samples)))["images"][0, :, 0, 0].tolist() == [30, 120, 90]
    assert predicted(pushed, model, picture)[0]["box"] == [16, 40, 48, 80]
    with pytest.raises(JetfleetError, match=r"not offsets from their cells\. They have the form of yolox\."):
        Pushed(model, task="yolov5")


def test_outputs_that_fit_several_tasks_are_not_guessed_and_a_list_of_boxes_is_no_classifier(tmp_path):
    with pytest.raises(JetfleetError, match="fit yolov8 and yolov5 and yolox-decoded, which give different answers"):
        Pushed(models.answering(tmp_path, EVERY_FAMILY["yolox-decoded"]), task="yolo")
    seven = models.answering(tmp_path, EVERY_FAMILY["yolov7-e2e"])
    assert Pushed(seven, task="yolo").manifest.task.kind == "yolov7-e2e"
    with pytest.raises(JetfleetError, match=r"one answer for each picture.*the form of yolov7-e2e\."):
        Pushed(seven, task="classification")
    for kind in ("boxes", "boxes-normalised", "boxes-tensorflow"):
        assert Pushed(models.answering(tmp_path, EVERY_FAMILY[kind]), task="ssd").manifest.task.kind == kind


def test_an_output_that_is_not_decoded_is_named(tmp_path):
    model = models.answering(tmp_path, EVERY_FAMILY["yolov8"] | {"features": np.zeros((1, 9), "f")})
    assert "the output 'features' is not decoded" in Pushed(model, task="yolo").warnings


def test_a_classifier_with_several_outputs_gives_the_best_of_each(tmp_path):
    model = classifier(tmp_path, colour=5 * np.eye(3), age=5 * np.eye(3)[:, [2, 0]])
    (labels := tmp_path / "labels.txt").write_text("red;green;blue\nnew;old\n")
    (config := tmp_path / "sgie.txt").write_text(
        "[property]\nnetwork-type=1\nlabelfile-path=labels.txt\nnet-scale-factor=0.004\n"
    )
    picture = photo(tmp_path)
    best = [(p["output"], p["label"]) for p in predicted(Pushed(model, deepstream_config=config), model, picture)]
    assert best == [("colour", "green"), ("age", "old")]
    labels.write_text("red\ngreen\nblue\n")
    assert "the output 'age' is not decoded" in Pushed(model, deepstream_config=config).warnings
    chosen = Pushed(model, task="classification", head=["age"], labels=("new", "old"))
    assert [p["label"] for p in predicted(chosen, model, picture)] == ["old", "new"]


@pytest.mark.parametrize(
    ("keys", "outputs", "kind"),
    [
        ("parse-bbox-func-name=NvDsInferParseCustomDDETRTAO", BACKGROUND_FIRST, "tao-detr"),
        ("parse-bbox-func-name=NvDsInferParseYoloPose", EVERY_FAMILY["yolo-pose"], "yolo-pose"),
        ("parse-bbox-func-name=NvDsInferParseYoloOBB", EVERY_FAMILY["yolo-obb"], "yolo-obb"),
        ("parse-bbox-func-name=NvDsInferParseCustomYolox", EVERY_FAMILY["yolox"], "yolox"),
        ("parse-bbox-func-name=NvDsInferParseRTDETR", EVERY_FAMILY["rt-detr"], "rt-detr"),
        (
            "network-type=3\nparse-bbox-instance-mask-func-name=NvDsInferParseYoloSeg",
            EVERY_FAMILY["yolo-seg"],
            "yolo-seg",
        ),
        ("network-type=2", {"out": models.normal(1, 3, 16, 16)}, "semantic"),
    ],
)
def test_deepstream_names_the_task_by_its_parser(keys, outputs, kind, tmp_path):
    (config := tmp_path / "pgie.txt").write_text(f"[property]\n{keys}\n")
    pushed = Pushed(models.answering(tmp_path, outputs), deepstream_config=config, labels=LABELS)
    assert (pushed.manifest.task.kind, pushed.labels) == (kind, ["background"] * (kind == "tao-detr") + list(LABELS))


def test_the_official_rt_detr_export_is_told_the_inputs_own_size(tmp_path):
    nodes = [
        models.node("Cast", ["orig_target_sizes"], ["sides"], to=1),
        models.node("Concat", ["sides", "sides"], ["both"], axis=1),
        models.node("Mul", ["shares", "both"], ["boxes"]),
        *(models.node("Identity", [f"{name}.value"], [name]) for name in ("labels", "scores")),
    ]
    inputs = {"images": [1, 3, 32, 64], "orig_target_sizes": ("int64", [1, 2])}
    outputs = {"labels": ("int64", [1, 1]), "boxes": [1, 1, 4], "scores": [1, 1]}
    weights = {
        "shares": np.float32([[[0.25, 0.5, 0.75, 1]]]),
        "labels.value": np.int64([[1]]),
        "scores.value": np.float32([[0.9]]),
    }
    model = models.save(tmp_path, nodes, inputs, outputs, weights)
    assert predicted(Pushed(model, task="d-fine"), model, photo(tmp_path))[0]["box"] == [32, 32, 96, 64]


def test_hugging_faces_files_beside_the_model_or_above_its_folder(tmp_path):
    config = {"architectures": ["ResNetForImageClassification"], "id2label": dict(enumerate(LABELS))}
    processor = {"size": 32, "crop_pct": 0.875, "resample": 3, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    for name, content in (("config.json", config), ("preprocessor_config.json", processor)):
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    (tmp_path / "onnx").mkdir()
    for folder in (tmp_path, tmp_path / "onnx"):
        pushed = Pushed(classifier(folder, logits=np.eye(3)))
        settings = pushed.manifest.task.preprocessing
        assert (pushed.labels, settings.crop_share, settings.std) == (list(LABELS), 0.875, (0.25,) * 3)
        assert "other than bilinear" in pushed.warnings
    assert place((72, 36), settings)[1:5] == (-20, -2, 72, 36)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"width": "wide"')
    with pytest.raises(JetfleetError, match=r"preprocessor_config\.json in .* cannot be read"):
        Pushed(classifier(tmp_path, logits=np.eye(3)))


def test_a_label_map_counts_from_one_and_says_where_that_is_unclear(tmp_path):
    items = [
        "id: 3 name: '/m/3' display_name: \"car\"",
        "name: 'person'\n id: 1",
        "id: 2, name: 'bicycle' keypoints { id: 0 }",
    ]
    (path := tmp_path / "label_map.pbtxt").write_text("# map\n" + "".join(f"item {{\n {item}\n}}\n" for item in items))

    def pushed(kind, outputs=None):
        return Pushed(models.answering(tmp_path, outputs or EVERY_FAMILY[kind]), task=kind, labels=path)

    assert (pushed("yolov8").labels, "counts from 1" in pushed("yolov8").warnings) == (list(LABELS), False)
    assert (pushed("yolo-e2e").labels, "'person' is taken for its class 0" in pushed("yolo-e2e").warnings) == (
        list(LABELS),
        True,
    )
    assert pushed("boxes-tensorflow").labels == pushed("rt-detr", BACKGROUND_FIRST).labels == ["background", *LABELS]


def test_from_keeps_what_is_not_given_and_takes_what_a_retraining_changed(tmp_path):
    def export(names=LABELS, side=64):
        outputs = {"output0": EVERY_FAMILY["yolov8"]["output0"] * np.float32(np.random.default_rng().uniform(0.99, 1))}
        return ultralytics(models.answering(tmp_path, outputs, ("n", 3, "h", "w")), "detect", names, (side, side))

    own = {"precision": "fp16", "max_batch": 4, "class_thresholds": {"car": 0.6}, "tolerance": ["0.07"], "pad": 0}
    first = Pushed(export(), samples=photo(tmp_path), **own)
    retrained = Pushed(export(), base=first).manifest
    kept = ("recipe", "task", "inputs")
    assert [getattr(retrained, part) for part in kept] == [getattr(first.manifest, part) for part in kept]
    assert (retrained.proof.samples, retrained.proof.comparators) == (
        first.manifest.proof.samples,
        first.manifest.proof.comparators,
    )

    renamed = Pushed(None, base=first, scratch=tmp_path, labels=("Person", "Rad", "Auto"), threshold=0.4)
    decoding = renamed.manifest.task.decoding
    assert (renamed.manifest.original, decoding.threshold, decoding.class_thresholds) == (
        first.manifest.original,
        0.4,
        {2: 0.6},
    )
    assert Pushed(export(), base=renamed).labels == ["Person", "Rad", "Auto"]

    changed = Pushed(export(LABELS[::-1], 96), base=first)
    assert (changed.labels, changed.manifest.task.decoding.class_thresholds) == (list(LABELS[::-1]), {0: 0.6})
    assert changed.manifest.recipe.profiles[0]["images"].max == (4, 3, 96, 96)
    assert changed.sources["the model's metadata"] == ["labels", "size"]


def test_from_keeps_each_classs_settings_with_that_class(tmp_path):
    def pushed(**given):
        return Pushed(None, base=first, scratch=tmp_path, **given).manifest.task.decoding.class_thresholds

    model = ultralytics(models.answering(tmp_path, EVERY_FAMILY["yolov8"]), "detect", LABELS, (64, 64))
    first = Pushed(model, exclude_classes=[LABELS[0]], class_thresholds={LABELS[1]: 0.7})
    assert pushed(labels=(*LABELS[1:], LABELS[0])) == {2: 2.0, 0: 0.7}
    assert pushed(class_thresholds={LABELS[2]: 0.5}) == {0: 2.0, 2: 0.5}
    assert pushed(class_thresholds={LABELS[0]: 0.5}) == {0: 0.5}
    assert pushed(exclude_classes=[]) == {1: 0.7}
    assert pushed(labels=("1", "2", "3")) == {0: 2.0, 1: 0.7}


def test_another_models_calibration_cache_is_refused(tmp_path):
    model, cache = models.scaler(tmp_path), tmp_path / "int8.cache"
    cache.write_text(
        "TRT-8502-EntropyCalibration2\r\nx: 3c010a14\r\n(Unnamed Layer* 1) [Shuffle]_output: 3c01\r\ny: 3c01\r\n"
    )
    assert Pushed(model, calibration_cache=cache).manifest.recipe.precision == "int8"
    for lines in ("x: 3c010a14\n/model.0/conv/Conv_output_0: 3c010a14\noutput0: 3c010a14\n", ""):
        cache.write_text(f"TRT-8502-EntropyCalibration2\n{lines}")
        with pytest.raises(JetfleetError, match="not this model's calibration cache"):
            Pushed(model, calibration_cache=cache)


@pytest.mark.parametrize(("declared", "shape"), [([0], (0,)), (["n", 4], (0, 4)), ([1, "boxes", 4], (1, 0, 4))])
def test_an_input_with_no_elements_is_a_sample(declared, shape, tmp_path):
    nodes = [models.node("ReduceSum", ["extra"], ["sum"], keepdims=0), models.node("Add", ["x", "sum"], ["y"])]
    model = models.save(tmp_path, nodes, {"x": [1, 4], "extra": declared}, {"y": [1, 4]})
    manifest = Pushed(model, samples=models.npz(tmp_path, extra=np.zeros(shape, "f"), **models.X)).manifest
    assert (manifest.proof.real, manifest.recipe.profiles[0]["extra"].min) == (True, shape)
