"""A picture in; labels, and boxes in its own pixels, out."""

import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jetfleet_client import InferenceError
from jetfleet_client.answer import decode
from jetfleet_client.vision import settings as plain
from jetfleet_client.vision.boxes import Boxes, kept, overlaps, to_source
from jetfleet_client.vision.geometry import place
from jetfleet_client.vision.preprocessing import rows_used, to_pixels
from jetfleet_protocol import manifest
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import open_image
from jetfleet_protocol.manifest import Decoding, Preprocessing, Task
from tests.support.detectors import EVERY_FAMILY, LABELS, OUTPUTS

LETTERBOX = Preprocessing(width=64, height=64, resize="letterbox", pad=114)


def found(kind, outputs=None, settings=LETTERBOX, source=(640, 320), **decoding):
    task = Task(kind=kind, preprocessing=settings, decoding=Decoding(**{"threshold": 0.25} | decoding))
    answer = decode(task.plain(), outputs or EVERY_FAMILY[kind], (), place(source, settings))[0]
    return [(p["label"], p["score"], tuple(p.get("box", ()))) for p in answer.predictions(LABELS)]


def decoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return np.asarray(open_image(buffer, "it"))


@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_every_family_gives_the_same_boxes_in_source_pixels(kind):
    assert found(kind) == [("person", 0.9, (80, 40, 240, 240)), ("car", 0.8, (320, 80, 600, 280))]


def test_lists_whose_class_numbers_could_be_scores_or_a_count():
    lists = ([[[0.1, 0.1, 0.5, 0.5], [0.3, 0.6, 0.6, 0.9]]], [[0, 1]], [[0.9, 0.8]], [2])
    names = [f"TFLite_Detection_PostProcess{suffix}" for suffix in ("", ":1", ":2", ":3")]
    tflite = {name: np.array(values, "f") for name, values in zip(names, lists, strict=True)}
    assert [each[:2] for each in found("boxes-tensorflow", tflite)] == [("person", 0.9), ("bicycle", 0.8)]

    one_object = {
        "boxes": np.array([[8, 20, 24, 40]], "f"),
        "labels": np.array([2]),
        "scores": np.array([0.9], "f"),
        "masks": np.zeros((1, 1, 64, 64), "f"),
    }
    assert [each[:2] for each in found("boxes", one_object)] == [("car", 0.9)]


def test_every_item_of_a_batch_of_arrays_is_decoded():
    task = Task(kind="classification", decoding=Decoding(max_results=1))
    assert [item.labels(LABELS) for item in decode(task.plain(), {"y": np.eye(3)[1:]}, (), None)] == [
        ["bicycle"],
        ["car"],
    ]


def test_yolov8_with_its_channels_last():
    assert found("yolov8", {"o": OUTPUTS["yolov8"]["output0"].transpose(0, 2, 1)}) == found("yolov8")


def test_detectnets_anchor_is_half_a_pixel_into_its_cell():
    coverage, offsets = np.zeros((1, 1, 34, 60), np.float32), np.zeros((1, 4, 34, 60), np.float32)
    coverage[0, 0, 5, 10], offsets[0, :, 5, 10] = 1, (1, 0.5, 1, 0.5)
    settings = Preprocessing(width=960, height=544)
    assert found("detectnet-v2", {"b": offsets, "c": coverage}, settings, (960, 544))[0][2] == (125.5, 63, 195.5, 98)


def test_thresholds_overlap_and_counts():
    def scores(**decoding):
        return [score for _, score, _ in found("yolov8", **decoding)]

    assert scores(overlap=1) == [0.9, 0.8, 0.75]
    assert scores(overlap=1, max_per_class=1) == [0.9, 0.8]
    assert scores(class_thresholds={0: 0.95}) == [0.8]
    assert scores(threshold=0.95, class_thresholds={2: 0.5}) == [0.8]
    assert scores(max_results=1) == [0.9]


def test_a_classifiers_activation_is_the_versions_and_not_the_answers():
    def best(scores, activation="none"):
        return found("classification", {"y": np.float32([scores])}, threshold=0, activation=activation)[0][:2]

    assert best([0.1, 0.7, 0.2]) == best(np.log([0.1, 0.7, 0.2]) + 5, "softmax") == ("bicycle", 0.7)
    assert best([0], "sigmoid") == ("person", 0.5)
    with pytest.raises(InferenceError, match="NaN or infinity"):
        best([np.nan, 1, 2])


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "letterbox-corner", "crop"])
@pytest.mark.parametrize("size", [(300, 200), (200, 300)])
@pytest.mark.parametrize("filter", ["opencv", "pillow"])
def test_a_patch_is_found_where_it_was(resize, size, filter):
    image, settings = Image.new("RGB", size), Preprocessing(width=120, height=100, resize=resize, pad=50, color="bgr")
    image.paste("red", (80, 90, 140, 130))
    blue, _, red = to_pixels(np.asarray(image), "rgb", settings.plain()._replace(filter=filter))[0]
    rows, columns = np.nonzero(red > 127)
    box = to_source(np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]), place(size, settings))
    np.testing.assert_allclose(box, (80, 90, 140, 130), atol=2)
    assert blue.max() == (50 if "letterbox" in resize else 0)


def test_pictures_decode_to_what_a_viewer_shows():
    grey = np.uint8([[0, 60, 120], [180, 240, 255]])
    upright = np.dstack([grey] * 3)
    turned = Image.Exif()
    turned[0x0112] = 6
    np.testing.assert_array_equal(decoded(Image.fromarray(np.rot90(upright)), exif=turned), upright)
    np.testing.assert_array_equal(decoded(Image.fromarray(grey)), upright)
    for format in ("PNG", "TIFF"):
        np.testing.assert_array_equal(decoded(Image.fromarray(grey.astype(np.uint16) * 257), format), upright)
    assert decoded(Image.fromarray(np.uint8([[[9, 9, 9, 0], [9, 9, 9, 255]]]))).tolist() == [[[255] * 3, [9] * 3]]
    with pytest.raises(JetfleetError, match="black and white are unknown"):
        decoded(Image.fromarray(np.float32([[300]])), "TIFF")


sides = st.integers(2, 150)


@given(sides, sides, sides, sides, st.integers(0, 9))
def test_each_filter_is_within_one_level_of_its_library(width, height, new_width, new_height, seed):
    frame, size = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8), (new_width, new_height)
    theirs = {
        "opencv": cv2.resize(frame, size),
        "pillow": Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR),
    }
    for filter, wanted in theirs.items():
        ours = to_pixels(frame, "rgb", plain.Preprocessing(*size, filter=filter, layout="nhwc"))[0]
        assert np.abs(ours.astype(int) - np.asarray(wanted)).max() <= 1


def test_a_cameras_frame_is_shrunk_to_the_very_bytes_that_pillow_gives():
    frame = np.random.default_rng(0).integers(0, 256, (360, 640, 3), np.uint8)
    ours = to_pixels(frame, "rgb", plain.Preprocessing(224, 224, layout="nhwc"))[0]
    np.testing.assert_array_equal(ours, Image.fromarray(frame).resize((224, 224), Image.Resampling.BILINEAR))


def test_the_filters_differ_on_fine_stripes():
    stripes = np.tile(np.uint8([0, 255, 255, 0]), (64, 16))
    means = [to_pixels(stripes, "grey", plain.Preprocessing(16, 16, filter=f)).mean() for f in ("opencv", "pillow")]
    assert means == pytest.approx([255, 128], abs=2)


def test_nv12_is_converted_as_opencv_converts_it():
    frame = np.random.default_rng(0).integers(0, 256, (30, 24), np.uint8)
    for filter in ("opencv", "pillow"):
        ours = to_pixels(frame, "nv12", plain.Preprocessing(24, 20, filter=filter, layout="nhwc"))[0]
        assert np.abs(ours.astype(int) - cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)).max() <= 1


@given(st.integers(0, 600), st.integers(0, 9), st.sampled_from([None, 1, 40]), st.sampled_from([1, 150, 1000]))
def test_nms_in_blocks_keeps_what_one_box_at_a_time_would(count, seed, max_per_class, max_results):
    random = np.random.default_rng(seed)
    starts, classes = random.uniform(0, 200, (count, 2)), random.integers(0, 3, count)
    boxes = Boxes(np.hstack([starts, starts + 30]), random.random(count), classes, np.arange(count))
    wanted, shared = [], overlaps(boxes.corners, boxes.corners)
    for row in np.argsort(-boxes.scores):
        rivals = [other for other in wanted if classes[other] == classes[row]]
        if len(rivals) != max_per_class and all(shared[row, other] <= 0.45 for other in rivals):
            wanted.append(row)
    decoding = plain.Decoding(max_results=max_results, max_per_class=max_per_class)
    assert kept(boxes, decoding, suppress=True).rows.tolist() == wanted[:max_results]


@pytest.mark.parametrize("name", ["Preprocessing", "BoxLimits", "Decoding"])
def test_the_clients_settings_have_the_manifests_fields_and_defaults(name):
    fields, ours = getattr(manifest, name).model_fields, getattr(plain, name)
    defaults = {key: f.get_default(call_default_factory=True) for key, f in fields.items() if not f.is_required()}
    assert (set(ours._fields), ours._field_defaults) == (set(fields), defaults)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 1), st.sampled_from(["stretch", "crop", "letterbox"]))
def test_the_rows_that_are_not_copied_change_nothing(side, factor, extra, resize):
    frame = np.random.default_rng(side).integers(0, 256, (side * factor + extra, side * factor, 3), np.uint8)
    settings, copied = plain.Preprocessing(side, side, resize, "opencv"), 255 - frame
    for rows in rows_used("bgr", place(frame.shape[1::-1], settings), settings):
        copied[rows] = frame[rows]
    np.testing.assert_array_equal(to_pixels(copied, "bgr", settings), to_pixels(frame, "bgr", settings))
    assert extra or factor < 3 or not np.array_equal(copied, frame)
