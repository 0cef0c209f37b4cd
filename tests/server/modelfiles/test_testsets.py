"""Labelled pictures as people keep them, and what is wrong with them."""

import pytest
from PIL import Image

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.testsets import read_pictures
from jetfleet_server.modelfiles.testsets import pack
from tests.support import testsets
from tests.support.frames import LABELS

NAMES = "names:\n  0: red\n  1: green\n  2: blue\n"


def read(path, keypoints=None):
    """Returns each picture's classes and annotations, by the stem of its name."""
    packed = pack.pack_test_set(path, file := path.parent / "packed", keypoints)
    names = packed.classes or LABELS
    return {p.name.rpartition("/")[2]: [(names[a.label], a) for a in p.annotations] for p, _ in read_pictures(file)}


def split_yolo(root, pictures, labels, split, yaml):
    testsets.yolo(root, 5, pictures.format("train"), labels.format("train"), None)
    return testsets.yolo(root, 3, pictures.format(split), labels.format(split), yaml)


def listed(root):
    testsets.yolo(root, 5, yaml=NAMES + "val: val.txt")
    (root / "val.txt").write_bytes(b"./images/0.png\r\nimages\\1.png\r\n\r\ndata/images/2.png")
    return root


def beside(root):
    testsets.yolo(root, 3, ".", ".", None)
    (root / "classes.txt").write_text("\n".join(LABELS))
    (root / "._0.png").write_bytes(b"macOS")
    path = root / "0.txt"
    path.write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().replace(b".", b",").replace(b" ", b"\t").replace(b"\n", b"\r\n\r\n")
    )
    return root


LAYOUTS = {
    "yolo": lambda root: testsets.yolo(root, 3),
    "the yaml itself": lambda root: testsets.yolo(root, 3) / "data.yaml",
    "no yaml": lambda root: testsets.yolo(root, 3, yaml=None),
    "labelImg": beside,
    "a list": listed,
    "Ultralytics": lambda root: split_yolo(
        root,
        "images/{}",
        "labels/{}",
        "val",
        NAMES + "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\n",
    ),
    "Roboflow": lambda root: split_yolo(
        root,
        "{}/images",
        "{}/labels",
        "valid",
        NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n",
    ),
    "another machine's": lambda root: split_yolo(
        root, "images/{}", "labels/{}", "val", NAMES + "val: C:\\data\\x\\images\\val\n"
    ),
    "splits with no yaml": lambda root: split_yolo(root, "{}/images", "{}/labels", "test", None),
    "years": lambda root: split_yolo(root, "Images/{}2017", "Labels/{}2017", "val", None),
    "labels below": lambda root: testsets.yolo(root, 3, ".", yaml=None),
    "a full path": lambda root: split_yolo(root, "{}", "{}", "val", NAMES + f"val: {root}/val\n"),
    "an unlabelled test split": lambda root: testsets.yolo(
        testsets.coco(root, 5, "test"), 3, yaml=NAMES + "test: test\nval: images"
    ),
    "coco's namesakes": lambda root: testsets.coco(
        testsets.coco(root, 5, "val", "annotations/a_val.json"), 3, "test", "annotations/a_test.json"
    ),
    "coco": lambda root: testsets.coco(root, 3),
    "coco's own": lambda root: testsets.coco(
        testsets.coco(root, 0, "train", "annotations/instances_train.json"),
        3,
        "val2017",
        "annotations/instances_val2017.json",
    ),
    "the json itself": lambda root: testsets.coco(root, 3, "val", "annotations/x.json") / "annotations/x.json",
    "Roboflow's coco": lambda root: testsets.coco(
        testsets.coco(root, 5, "train", "train/_annotations.coco.json"), 3, "valid", "valid/_annotations.coco.json"
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_labels(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = LAYOUTS[layout](tmp_path / "set").relative_to(tmp_path)
    found = {name: [(label, a.box) for label, a in own] for name, own in read(given).items()}
    assert found == {f"{n}.png": [(LABELS[label], box) for label, box in testsets.squares(n)[1]] for n in range(3)}


def test_folders_are_classes_and_a_training_split_is_left_out(tmp_path):
    testsets.folders(tmp_path / "set/train", 5)
    (testsets.folders(tmp_path / "set/val", 1) / "red/Thumbs.db").touch()
    packed = pack.pack_test_set(tmp_path / "set", tmp_path / "packed", None)
    found = {p.name: packed.classes[p.annotations[0].label] for p, _ in read_pictures(tmp_path / "packed")}
    assert found == {f"val/{name}/0.png": name for name in LABELS}


def test_polygons_keypoints_and_turned_photographs(tmp_path):
    root = testsets.yolo(tmp_path / "set", 3)
    (root / "labels/0.txt").write_text("1 0 0 0.5 0 0.5 0.25\n")
    (root / "labels/1.txt").write_text("1 0.5 0.5 1 1 0.25 0.5 2\n")
    (root / "labels/2.txt").unlink()
    (root / "labels/turned.txt").write_text("0 0.5 0.5 1 1")
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (40, 20)).save(root / "images/turned.jpg", exif=exif)
    found = read(root)
    assert found["0.png"][0][1].polygons == (((0, 0), (32, 0), (32, 16)),)
    assert found["1.png"][0][1].keypoints == ((16, 32, 2),)
    assert (found["2.png"], found["turned.jpg"][0][1].box) == ([], (0, 0, 20, 40))
    (root / "labels/0.txt").write_text("1 0.5 0.5 1 1 0.25 0.5 0 0\n")
    (root / "labels/1.txt").unlink()
    assert read(root, (2, 2))["0.png"][0][1].keypoints == ((16, 32, 1), (0, 0, 0))


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("labels/1.txt", "0 0.5 0.5 0.1 0.1\n0 0.9 0.5 0.4 0.1", r"1.txt, line 2, reaches outside its picture"),
        ("labels/1.txt", "0 32 32 8 8", "line 1, reaches outside.*shares of the picture"),
        ("labels/1.txt", "3 0.5 0.5 0.1 0.1", "line 1, has the class 3, and the set names only 3"),
        ("labels/1.txt", "red 0.5 0.5 0.1 0.1", "line 1, is not a class number"),
        ("labels/1.txt", "0 nan 0.5 0.1 0.1", "line 1, is not a class number"),
        ("labels/1.txt", "0 0.5 0.5 0.1 0.1 0.9", "line 1, has 5 values"),
        ("labels/1.txt", "0 0.5 0.5 -0.1 0.1", "line 1, has a negative width"),
        ("labels/9.txt", "0 0.5 0.5 0.1 0.1", "9.txt labels a picture that is missing"),
        ("images/1.png", "<html>", "1.png cannot be read as an image"),
        ("images/4.HEIC", "ftypheic", "4.HEIC cannot be read as an image"),
        ("data.yaml", NAMES + "val: ../other", "data.yaml, line 5, leads out of"),
        ("data.yaml", NAMES + "path: ..\nval: other", "data.yaml, line 6, leads out of"),
        ("data.yaml", NAMES + "val: valid", "line 5, names .*valid, which is missing"),
        ("data.yaml", NAMES + "kpt_shape: 17", "line 5, is not understood"),
    ],
)
def test_a_fault_in_yolo_labels_is_named_with_its_file_and_line(file, content, said, tmp_path):
    testsets.yolo(tmp_path / "other", 1)
    (testsets.yolo(tmp_path / "set", 3) / file).write_text(content)
    with pytest.raises(JetfleetError, match=said):
        read(tmp_path / "set")


@pytest.mark.parametrize(
    ("part", "change", "said"),
    [
        ("images", {"file_name": "gone.png"}, r"images\[1\], names the picture gone.png, which is missing"),
        ("images", {"file_name": "../other/images/0.png"}, r"images\[1\], leads out of"),
        ("images", {"width": 100}, "has 1.png as 100x64, and it is 64x64"),
        ("images", {"id": 0}, "one id to two"),
        ("annotations", {"bbox": [40, 40, 48, 48]}, r"annotations\[1\], reaches outside"),
        ("annotations", {"bbox": [1, 2]}, r"annotations\[1\], is malformed"),
        ("annotations", {"category_id": 1}, r"annotations\[1\], has the unknown category 1"),
        ("annotations", {"image_id": 77}, r"annotations\[1\], is of the image 77"),
        ("annotations", {"segmentation": {"size": [64, 64], "counts": [10**12]}}, "a mask of another size"),
    ],
)
def test_a_fault_in_coco_labels_is_named_with_its_entry(part, change, said, tmp_path):
    testsets.yolo(tmp_path / "other", 1)
    with pytest.raises(JetfleetError, match=said):
        read(testsets.coco(tmp_path / "set", 3, change=lambda document: document[part][1].update(change)))


def test_links_that_leave_empty_sets_and_too_many_pictures_are_refused(tmp_path, monkeypatch):
    (root := tmp_path / "set").mkdir()
    with pytest.raises(JetfleetError, match="holds no pictures"):
        read(root)
    (testsets.folders(root) / "red/loop").symlink_to(root / "red")
    (link := root / "red/private.png").symlink_to(testsets.folders(tmp_path / "other") / "red/0.png")
    with pytest.raises(JetfleetError, match=r"private.png leads out of"):
        read(root)
    link.rename(root / "loose.png")
    with pytest.raises(JetfleetError, match=r"loose.png has no labels"):
        read(root)
    (root / "loose.png").unlink()
    monkeypatch.setattr(pack, "MAX_PICTURES", 5)
    with pytest.raises(JetfleetError, match=r"holds 6 pictures.*may have 5"):
        read(root)
