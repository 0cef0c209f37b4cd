"""The metrics against pycocotools and against sums by hand, and the agreement of two versions."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jetfleet_client.vision.decoder import Found
from jetfleet_client.vision.masks import Masks, Region, runs_in
from jetfleet_client.vision.settings import Decoding
from jetfleet_protocol.quality import Shadowing, ShadowReport, concluded, worst_drop
from jetfleet_protocol.scoring import shapes
from jetfleet_protocol.scoring.accuracy import class_numbers
from jetfleet_protocol.scoring.agreement import Agreement, Side
from jetfleet_protocol.scoring.metrics import OTHER, AveragePrecision, MeanIou, TopOne
from jetfleet_protocol.testsets import Annotation

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of pycocotools
SIZE = WIDTH, HEIGHT = 120, 90


def outline(random):
    centre, angles = random.uniform(0, SIZE), np.sort(random.uniform(0, 2 * np.pi, random.integers(3, 9)))
    spokes = random.uniform(6, 30, (len(angles), 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return (centre + spokes).clip(-1, np.add(SIZE, 1))


def rle(*outlines):
    return coco_masks.merge(coco_masks.frPyObjects([each.ravel().tolist() for each in outlines], HEIGHT, WIDTH))


def dense(region):
    shapes.paint(picture := np.zeros((HEIGHT, WIDTH), bool), region, True)
    return picture


def masks_of(*pictures):
    return Masks(SIZE, lambda: [Region(0, 0, picture.astype(bool)) for picture in pictures])


def test_polygons_fill_the_very_pixels_that_coco_fills():
    random = np.random.default_rng(1)
    for _ in range(300):
        outlines = [outline(random).round(random.integers(3)) for _ in range(random.integers(1, 4))]
        region = shapes.region_of(Annotation(label=0, polygons=[each.tolist() for each in outlines]), SIZE)
        assert np.array_equal(dense(region), coco_masks.decode(rle(*outlines)))


@pytest.mark.parametrize(("kind", "theirs"), [("boxes", "bbox"), ("masks", "segm"), ("keypoints", "keypoints")])
@pytest.mark.parametrize("seed", range(3))
def test_average_precision_is_that_of_pycocotools(kind, theirs, seed):
    """With crowds, unlabelled keypoints, twins, wrong classes, empty pictures and more predictions than are counted."""
    random, metric, truths, results = np.random.default_rng(seed), AveragePrecision(kind), [], []
    for image in range(40):
        annotations, guesses = [], []
        for _ in range(random.integers(5)):
            points, label, crowd = outline(random), int(random.integers(4)), bool(random.random() < 0.1)
            (low, high), mask = (points.min(axis=0), points.max(axis=0)), rle(points)
            seen = random.integers(0, 3, (17, 1)) * (random.random() > 0.15)
            joints, area = np.hstack([random.uniform(low, high, (17, 2)), seen]), float(coco_masks.area(mask))
            shape = {"runs": runs_in(mask["counts"].decode())} if crowd else {"polygons": [points.tolist()]}
            annotations.append(
                Annotation(label=label, box=(*low, *high), keypoints=joints.tolist(), area=area, crowd=crowd, **shape)
            )
            truths.append(
                {"id": len(truths) + 1, "image_id": image, "category_id": label, "iscrowd": int(crowd), "area": area}
                | {"bbox": [*low, *(high - low)], "segmentation": mask if crowd else [points.ravel().tolist()]}
                | {"keypoints": joints.ravel().tolist(), "num_keypoints": int(np.count_nonzero(seen))}
            )
            for _ in range(110 if image == 5 else random.integers(3)):
                noise, named = random.uniform(0.1, 3), label if random.random() < 0.85 else int(random.integers(5))
                moved = points + random.normal(0, noise, points.shape), joints + random.normal(0, noise / 2, (17, 3))
                guesses.append((np.float32(random.random()), named, *moved))
        guesses.sort(key=lambda guess: -guess[0])
        scores, classes, outlines, joints = zip(*guesses, strict=True) if guesses else ((),) * 4
        boxes = np.reshape([[*each.min(axis=0), *each.max(axis=0)] for each in outlines], (-1, 4))
        masks = masks_of(*(coco_masks.decode(rle(each)) for each in outlines))
        found = Found(np.float32(scores), np.int64(classes), boxes, masks, np.reshape(joints, (-1, 17, 3)))
        metric.add(found, annotations, SIZE)
        for (score, label, points, own), box in zip(guesses, boxes, strict=True):
            given = {"bbox": [*box[:2], *(box[2:] - box[:2])], "segm": rle(points), "keypoints": own.ravel().tolist()}
            key = "segmentation" if theirs == "segm" else theirs
            results.append({"image_id": image, "category_id": label, "score": float(score), key: given[theirs]})
    truth = COCO()
    images = [{"id": number, "width": WIDTH, "height": HEIGHT} for number in range(40)]
    truth.dataset = {"info": {}, "images": images, "annotations": truths, "categories": [{"id": n} for n in range(5)]}
    truth.createIndex()
    oracle = COCOeval(truth, truth.loadRes(results), theirs)
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert 0.05 < oracle.stats[0] < 0.9
    assert list(metric.overall().values()) == pytest.approx(oracle.stats[1::-1], abs=1e-6)
    by_class = oracle.eval["precision"][..., :4, 0, -1].mean(axis=(0, 1))
    assert [list(metric.by_class()[label].values())[1] for label in range(4)] == pytest.approx(by_class, abs=1e-6)


def test_oriented_boxes_overlap_as_opencv_measures_them():
    random, overlapping = np.random.default_rng(2), 0
    for _ in range(200):
        pair = [
            cv2.boxPoints((random.uniform(20, 50, 2), random.uniform(5, 40, 2), random.uniform(0, 360))) for _ in "ab"
        ]
        shared = cv2.intersectConvexConvex(*pair)[0]
        one, other = (
            shapes.Shape(np.array([*c.min(axis=0), *c.max(axis=0)]), corners=c[:: random.choice([1, -1])]) for c in pair
        )
        assert shapes.likeness([one], [other])[0, 0] == pytest.approx(
            shared / (sum(map(cv2.contourArea, pair)) - shared), abs=1e-4
        )
        overlapping += shared > 0
    assert overlapping > 50


def test_top_1_counts_pictures_and_mean_iou_counts_classes():
    top = TopOne()
    for label, best in [(0, 0), (0, 0), (0, 1), (1, OTHER)]:
        top.add(Found(np.ones(2), np.array([best, label])), [Annotation(label=label)], SIZE)
    assert (top.overall(), top.by_class()) == ({"top-1": 0.5}, {0: {"top-1": 2 / 3}, 1: {"top-1": 0}})

    def band(left, right, **more):
        return Annotation(polygons=[[(left, 0), (right, 0), (right, HEIGHT), (left, HEIGHT)]], **more)

    columns, mean = np.tile(np.arange(WIDTH), (HEIGHT, 1)), MeanIou()
    labels = [band(0, 40, label=0), band(40, 60, label=1), band(100, 120, label=1, crowd=True)]
    mean.add(Found(np.ones(2), np.array([0, 1]), masks=masks_of(columns < 30, columns >= 30)), labels, SIZE)
    assert mean.by_class() == {0: {"mIoU": 30 / 40}, 1: {"mIoU": 20 / 70}}


def test_classes_match_by_name_as_people_write_them():
    number_of = class_numbers(["Hard_Hat", "tabby", "no-vest"])
    assert list(map(number_of, ["hard hat", "tabby, tabby cat", "No Vest", "vest"])) == [0, 1, 2, OTHER]


def agreement(active, shadow, labels=("a", "b")):
    def side(rows, names):
        table = np.reshape(rows, (-1, 3))
        boxes = table[:, 2:] * [1, 0, 1, 0] + [0, 0, 10, 10]
        return Side(Found(table[:, 0], table[:, 1].astype(int), boxes), names, Decoding(threshold=0.25))

    (counted := Agreement()).add_predictions(side(active, ("a", "b")), side(shadow, labels))
    return {name: (counted.agreed[name], of) for name, of in counted.compared.items()}


def test_boxes_agree_by_name_and_place_and_faint_ones_may_come_and_go():
    assert agreement([(0.9, 0, 0), (0.3, 1, 50)], [(0.5, 0, 2)]) == {"a": (2, 2)}
    assert agreement([(0.9, 0, 0)], [(0.9, 0, 6)]) == {"a": (0, 2)}
    assert agreement([(0.9, 0, 0)], [(0.9, 0, 0), (0.8, 0, 1)]) == {"a": (2, 3)}
    assert agreement([(0.9, 0, 0)], [(0.9, 0, 0)], labels=("b", "a")) == {"a": (0, 1), "b": (0, 1)}
    assert agreement([(0.9, 0, 0)], [(0.9, 1, 0)], labels=("b", "A")) == {"a": (2, 2)}
    assert agreement([(0.9, 1, 0)], []) == {"b": (0, 1)}
    assert agreement([], []) == {}


def test_classes_masks_and_tensors_agree_in_their_own_ways():
    counted, columns = Agreement(), np.tile(np.arange(WIDTH), (HEIGHT, 1))
    for best in ([0, 1], [1, 0]):
        counted.add_predictions(*(Side(Found(np.ones(2), np.array(own)), "ab", Decoding()) for own in ([0, 1], best)))
    found = (Found(np.ones(1), np.array([0]), masks=masks_of(columns < end)) for end in (80, 60))
    counted.add_predictions(*(Side(each, ["road"], Decoding()) for each in found))
    ones = np.ones(20)
    counted.add_tensors(
        {"near": ones, "far": ones, "nan": ones, "gone": ones},
        {"near": ones * 1.05, "far": ones * 1.2, "nan": ones * np.nan},
    )
    assert +counted.agreed == {"a": 1, "road": 75, "near": 1}
    assert counted.compared == {"a": 2, "road": 100, "near": 1, "far": 1, "nan": 1, "gone": 1}


@pytest.mark.parametrize(
    ("seconds", "frames", "agreed", "verdict"),
    [(59, 99, 0, None), (60, 49, 100, "inconclusive"), (60, 50, 89, "disagrees"), (60, 50, 90, "agrees")],
)
def test_a_shadow_passes_only_with_enough_frames_and_agreement(seconds, frames, agreed, verdict):
    report = ShadowReport(seconds=seconds, frames=frames, agreed=agreed, compared=100)
    assert concluded(report, Shadowing(seconds=60, min_agreement=0.9, min_frames=50)).verdict == verdict


def test_the_gate_takes_the_worst_figure_and_a_lost_one_counts_as_zero():
    old = {"mAP50": 0.9, "mAP50-95": 0.6, "mask mAP50-95": 0.5}
    assert worst_drop(old, old | {"mAP50": 0.1, "mAP50-95": 0.59}, {}) == (0.01, "mAP50-95")
    assert worst_drop(old, {"mAP50-95": 0.7}, {}) == (0.5, "mask mAP50-95")
    assert worst_drop({"top-1": 0.8}, {"top-1": 0.75}, {"top-1": 0.04}) == (0.01, "top-1")
