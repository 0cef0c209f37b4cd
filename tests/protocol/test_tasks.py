"""A picture in; labels, and boxes in its own pixels, out."""

import io

import numpy as np
import pytest
from PIL import Image

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import open_image, to_pixels
from jetfleet_protocol.manifest import Decoding, Preprocessing, Task
from jetfleet_protocol.preprocessing import place
from jetfleet_protocol.tasks import predictions
from tests.support.detectors import LABELS, OUTPUTS

LETTERBOX = Preprocessing(width=64, height=64, resize="letterbox", pad=114)


def found(kind, outputs=None, settings=LETTERBOX, source=(640, 320), **decoding):
    task = Task(kind=kind, preprocessing=settings, decoding=Decoding(**{"threshold": 0.25} | decoding))
    return [
        (p.label, p.score, p.box) for p in predictions(task, outputs or OUTPUTS[kind], LABELS, place(source, settings))
    ]


def decoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return np.asarray(open_image(buffer, "it"))


@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_family_gives_the_same_boxes_in_source_pixels(kind):
    assert found(kind) == [("person", 0.9, (80, 40, 240, 240)), ("car", 0.8, (320, 80, 600, 280))]


def test_every_item_of_a_batch_of_arrays_is_decoded():
    task = Task(kind="classification", decoding=Decoding(max_results=1))
    assert [(p.item, p.label) for p in predictions(task, {"y": np.eye(3)[1:]}, LABELS, None)] == [
        (0, "bicycle"),
        (1, "car"),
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
    with pytest.raises(JetfleetError, match="finite"):
        best([np.nan, 1, 2])


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "letterbox-corner", "crop"])
@pytest.mark.parametrize("size", [(300, 200), (200, 300)])
def test_a_patch_is_found_where_it_was(resize, size):
    image, settings = Image.new("RGB", size), Preprocessing(width=120, height=100, resize=resize, pad=50, color="bgr")
    image.paste("red", (80, 90, 140, 130))
    blue, _, red = to_pixels(image, settings)[0]
    rows, columns = np.nonzero(red > 127)
    box = place(size, settings).to_source(np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]))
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
