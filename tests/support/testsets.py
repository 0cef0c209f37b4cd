"""Labelled pictures of coloured squares, which `frames.spotter` finds, in each of the formats that people keep."""

import json

import cv2
import numpy as np

from tests.support.frames import CELL, LABELS

SIDE = 64


def squares(seed, count=3):
    """Returns a BGR picture, and each square's class and corners."""
    random, picture = np.random.default_rng(seed), np.zeros((SIDE, SIDE, 3), np.uint8)
    found = []
    for cell in random.choice((SIDE // CELL) ** 2, count, replace=False).tolist():
        (y, x), label = (CELL * each for each in divmod(cell, SIDE // CELL)), int(random.integers(3))
        picture[y : y + CELL, x : x + CELL, 2 - label] = random.integers(200, 256)
        found.append((label, (x, y, x + CELL, y + CELL)))
    return picture, found


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else cv2.imwrite(str(path), content)
    return path


def yolo(root, count=12, pictures="images", labels="labels", yaml="names: [red, green, blue]\nval: images\n"):
    for number in range(count):
        picture, found = squares(number)
        _write(root / pictures / f"{number}.png", picture)
        rows = (
            [label, *np.divide([(x1 + x2) / 2, (y1 + y2) / 2, CELL, CELL], SIDE)] for label, (x1, y1, x2, y2) in found
        )
        _write(root / labels / f"{number}.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))
    if yaml:
        _write(root / "data.yaml", yaml)
    return root


def coco(root, count=12, pictures="images", file="annotations.json", change=lambda document: None):
    categories = [{"id": 9 - number, "name": name} for number, name in reversed(list(enumerate(LABELS)))]
    document = {"images": [], "annotations": [], "categories": categories}
    for number in range(count):
        picture, found = squares(number)
        _write(root / pictures / f"{number}.png", picture)
        document["images"].append({"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE})
        document["annotations"] += [
            {"image_id": number, "category_id": 9 - label, "bbox": [*box[:2], CELL, CELL]} for label, box in found
        ]
    change(document)
    _write(root / file, json.dumps(document))
    return root


def folders(root, count=2):
    for name in LABELS:
        for number in range(count):
            _write(root / name / f"{number}.png", squares(number)[0])
    return root
