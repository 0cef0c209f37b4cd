"""Masks, keypoints, angles and pixels: their place in the picture, their compact form, and their comparison."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetfleet_client.answer import decode
from jetfleet_client.vision import masks
from jetfleet_client.vision.drawing import draw
from jetfleet_client.vision.geometry import place
from jetfleet_protocol.compare import WrongOutput, compare
from jetfleet_protocol.manifest import Comparator, Decoding, Preprocessing, Task
from tests.support.detectors import BACKGROUND_FIRST, EVERY_FAMILY, LABELS

LETTERBOX = Preprocessing(width=64, height=64, resize="letterbox")


def task(kind, **decoding):
    return Task(kind=kind, preprocessing=LETTERBOX, decoding=Decoding(**{"threshold": 0.25} | decoding))


def found(kind, outputs=None, **decoding):
    return decode(task(kind, **decoding).plain(), outputs or EVERY_FAMILY[kind], (), place((640, 320), LETTERBOX))[0]


def extent(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def changed(kind, where, value, output="output0"):
    outputs = {name: array.copy() for name, array in EVERY_FAMILY[kind].items()}
    outputs[output][where] = value
    return outputs


@pytest.mark.parametrize("kind", ["yolo-seg", "yolo-seg-e2e", "yolov5-seg"])
def test_a_mask_is_cut_to_its_box_and_travels_as_runs(kind):
    answer = pickle.loads(pickle.dumps(found(kind)))  # as through a multiprocessing queue
    dense, predictions = answer.masks.dense(), json.loads(json.dumps(answer.predictions(LABELS)))
    assert list(map(extent, dense)) == [(80, 40, 160, 240), (320, 80, 600, 280)]
    np.testing.assert_array_equal([masks.decoded(each["mask"]) for each in predictions], dense)
    drawn = np.asarray(draw(np.zeros((320, 640, 3), np.uint8), predictions))
    assert (drawn[150, 120].any(), drawn[150, 200].any()) == (True, False)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 3), st.sampled_from([0, 0.02, 0.5, 0.98, 1]))
def test_any_mask_comes_back_from_its_runs(width, height, margin, share):
    pixels = np.random.default_rng(width).random((height, width)) < share
    made = masks.Masks((width + margin, height + margin), lambda: [masks.Region(margin, margin // 2, pixels)])
    np.testing.assert_array_equal(masks.decoded(made.encoded()[0]), made.dense()[0])


def test_the_runs_are_cocos_and_ragged_masks_are_thinned_to_fit_a_record():
    pixels = np.zeros((40, 50), bool)
    pixels[5:30, 10:13], pixels[:, 49] = True, True
    assert masks.Masks((50, 40), lambda: [masks.Region(0, 0, pixels)]).encoded() == [
        {"size": [40, 50], "counts": "e<i0?000k\\1?"}
    ]
    noise = np.random.default_rng(0).random((1080, 1920)) < 0.5
    (thinned,) = masks.Masks((1920, 1080), lambda: [masks.Region(0, 0, noise)]).encoded()
    np.testing.assert_array_equal(masks.decoded(thinned), noise[::4, ::4])


@pytest.mark.parametrize("kind", ["yolo-pose", "yolo-pose-e2e"])
def test_keypoints_are_in_the_pictures_pixels(kind):
    np.testing.assert_allclose(found(kind).keypoints, [[[100, 60, 0.9]] * 17, [[400, 140, 0.8]] * 17], atol=1e-4)


def test_an_oriented_box_turns_and_crossing_ones_both_stay():
    outputs = changed("yolo-obb", (0, -1, 2), np.pi / 2)
    outputs["output0"][0, 2:4, [0, 2]] = 20, 4
    answer = found("yolo-obb", outputs)
    assert answer.labels(LABELS) == ["person", "car", "person"]
    np.testing.assert_allclose(answer.corners[2], [[150, 240], [190, 240], [190, 40], [150, 40]], atol=1e-3)
    np.testing.assert_allclose(answer.boxes[2], [150, 40, 190, 240], atol=1e-3)


def test_taos_background_is_never_reported_and_a_query_can_be_two_classes_in_rt_detr():
    outputs = {name: array.copy() for name, array in BACKGROUND_FIRST.items()}
    outputs["logits"][0, 5, :2] = 5, 4
    assert (found("tao-detr", outputs).classes.tolist(), found("rt-detr", outputs).classes.tolist()) == (
        [1, 3],
        [0, 1, 1, 3],
    )


def test_yolov7s_rows_may_be_none_or_of_several_pictures():
    rows = EVERY_FAMILY["yolov7-e2e"]["output"]
    assert len(found("yolov7-e2e", {"output": rows[:0]}).scores) == 0
    later = changed("yolov7-e2e", (1, 0), 2, "output")
    assert [item.classes.tolist() for item in decode(task("yolov7-e2e").plain(), later, (), None)] == [[0], [], [2]]
    with pytest.raises(WrongOutput, match="1 of 3 boxes"):
        compare(
            [Comparator(kind="detections", limit=0, margin=0.1)], task("yolov7-e2e"), [later], [{"output": rows[:1]}]
        )


def halves(channels=3):
    """Class 0 left of x = 16, and the last class right of it."""
    logits = np.zeros((1, channels, 16, 16), np.float32)
    logits[0, 0, :, :4], logits[0, -1, :, 4:] = 5, 5
    logits[0, 1, :4] = 9  # in the letterbox's padding
    return logits


@pytest.mark.parametrize(
    ("output", "activation", "classes"),
    [
        (halves(), "softmax", [0, 2]),
        (halves().transpose(0, 2, 3, 1), "softmax", [0, 2]),
        (halves().argmax(axis=1), "none", [0, 2]),
        (halves()[:, :1] - 2.5, "sigmoid", [0]),
    ],
    ids=["channels first", "channels last", "class numbers", "one channel"],
)
def test_semantic_masks_cover_the_picture_and_not_its_padding(output, activation, classes):
    answer = found("semantic", {"out": output}, activation=activation)
    assert (answer.classes.tolist(), answer.boxes) == (classes, None)
    assert list(map(extent, answer.masks.dense())) == [(0, 0, 160, 320), (160, 0, 640, 320)][: len(classes)]


@pytest.mark.parametrize(
    ("kind", "where", "slightly", "wrongly"),
    [
        ("yolo-seg", (0, 7, 0), 3.1, -3),
        ("yolo-seg-e2e", (0, 0, 6), 3.1, -3),
        ("yolo-pose", (0, 7 + 3 * 16, 0), 10.2, 14),
        ("yolo-pose-e2e", (0, 0, 8), 0.88, 0.3),
        ("yolo-obb-e2e", (0, 0, 6), 0.52, -0.5),
    ],
)
def test_the_check_sees_a_wrong_mask_keypoint_or_angle_in_a_right_box(kind, where, slightly, wrongly):
    comparators, sides = [Comparator(kind="detections", limit=0.05, margin=0.1, overlap=0.7)], []
    for value in (0.5 if "obb" in kind else EVERY_FAMILY[kind]["output0"][where], slightly, wrongly):
        sides.append(outputs := changed(kind, where, value))
        if "obb" in kind:  # a thin box, which has the same upright box when it is mirrored
            outputs["output0"][0, 0, 2:4] = 24, 4
    assert compare(comparators, task(kind), sides[:1], sides[1:2]) == {"detections": 0}
    with pytest.raises(WrongOutput, match="have no match"):
        compare(comparators, task(kind), sides[:1], sides[2:])


def test_the_check_counts_pixels_but_not_near_ties():
    comparators, semantic = [Comparator(kind="pixels", limit=0.01, margin=0.1)], task("semantic", activation="softmax")
    tied, nudged = np.zeros_like(halves()), np.random.default_rng(0).normal(0, 0.01, halves().shape).astype("f")
    assert compare(comparators, semantic, [{"out": tied}], [{"out": nudged}]) == {"pixels": 0}
    with pytest.raises(WrongOutput, match="192 of 256 pixels"):
        compare(comparators, semantic, [{"out": halves()}], [{"out": halves()[:, ::-1]}])
