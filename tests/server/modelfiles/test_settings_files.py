"""Labels, TOML and DeepStream files mean the same however they were saved."""

import unicodedata

import pytest

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.modelfiles.description import describe_version
from jetfleet_server.modelfiles.labels import read_labels

SAVINGS = {
    "clean": lambda text: text.encode(),
    "bom_and_crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old_mac": lambda text: text.replace("\n", "\r").encode(),
    "decomposed_accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank_lines": lambda text: ("\n \n" + text.replace("\n", "  \n\n")).encode(),
    "comments": lambda text: ("# für alle\n" + text.replace("\n", "  # note\n#off=1\n")).encode(),
}
LABELS = ["person", "vélo", "traffic light"]
NVINFER = """\
[property]
gpu-id=0
onnx-file=modèle.onnx
labelfile-path=labels.txt
net-scale-factor=0.5
offsets=100;110;120
model-color-format=1
infer-dims=3;544;960
batch-size=4
network-mode=2
int8-calib-file=unused.txt
maintain-aspect-ratio=1
num-detected-classes=3
gie-unique-id=1
[class-attrs-all]
pre-cluster-threshold=0.4
nms-iou-threshold=0.5
topk=20
[class-attrs-2]
pre-cluster-threshold=0.6
eps=0.7
"""


@pytest.fixture(params=SAVINGS)
def saved(request, tmp_path):
    def save(text):
        (tmp_path / "file").write_bytes(SAVINGS[request.param](text))
        return tmp_path / "file"

    return save


def from_nvinfer(path, **flags):
    return describe_version({"name": "m", "deepstream_config": path} | flags, None)[1:]


@pytest.mark.parametrize(
    "text",
    [
        "person\nvélo\ntraffic light\n",
        'person;\nvélo,\n"traffic light",,\n',
        "person;vélo;traffic light;\n",
        "person, vélo, traffic light",
        "path: ../coco\nnames:\n  0: person\n  1: vélo\n  2: traffic light\nnc: 3\n",
        "names:\n- person\n- 'vélo'\n- traffic light\n",
        "nc: 3\nnames: [person, 'vélo',\n  traffic light]\n",
        "0 person\n1 vélo\n2 traffic light\n",
        "2: 'traffic light'\n0: person\n1: vélo\n",
    ],
)
def test_labels(saved, text):
    assert read_labels(saved(text)).names == LABELS


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('{"id2label": {"1": "vélo", "0": "person"}}', LABELS[:2]),
        ("['person', 'vélo']", LABELS[:2]),
        ("tench, Tinca tinca\nC#\n", ["tench, Tinca tinca", "C#"]),
        ("نیم\u200cفاصله\n30\u00a0km\n赤\u3000信号\n", ["نیم\u200cفاصله", "30\u00a0km", "赤\u3000信号"]),  # noqa: RUF001
        ("0\n1\n2\n", ["0", "1", "2"]),
        ('names:\n- "\\u99AC"\n- "na\\xEFve"\n', ["馬", "naïve"]),
        ("names:\n- 0 t\n- 1 t\n- no\n- 007\n", ["0 t", "1 t", "no", "007"]),
        ("names: ['nail, long', nail]\n", ["nail, long", "nail"]),
        ("nc: 2\nnames: {1: emu, 0: ox}\n", ["ox", "emu"]),
        ("item { id: 0 name: 'ox' }\nitem { id: 2 name: 'emu' }\n", ["ox", "1", "emu"]),
        ("30 km/h\n50 km/h\n", ["30 km/h", "50 km/h"]),
    ],
)
def test_labels_keep_what_is_theirs(tmp_path, text, labels):
    (tmp_path / "labels").write_text(text)
    assert read_labels(tmp_path / "labels").names == labels


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("鶏\n馬\n", "shift_jis"), ("鸡\n马\n", "gbk"), ("crème\nñu\n", "cp1252"), ("ox\nemu\n", "utf-16")],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, text, encoding):
    (path := tmp_path / "labels.txt").write_text(text, encoding)
    with pytest.raises(JetfleetError, match=r"labels\.txt is not text in the encoding UTF-8.*--encoding"):
        read_labels(path)
    assert read_labels(path, encoding).names == text.split()
    with pytest.raises(JetfleetError, match=r"labels\.txt is not text.*Save it as UTF-8"):
        describe_version({}, path)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("# none\n", "no list"),
        ("1 a\n2 b", "none for 0"),
        ("0: a\n2: b", "none for 1"),
        ('{"a": 1}', "no list"),
        ("names: [a, b\n", "not valid YAML.*line 1"),
        ("names: " + "[" * 9999, "not valid YAML"),
        ("item { id: 1 name: 'a'", "not a valid label map"),
        ("item { id: 1 name: 'a' } item { id: 1 name: 'b' }", "id of its own"),
    ],
)
def test_labels_that_cannot_be_used(tmp_path, text, complaint):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(JetfleetError, match=complaint):
        read_labels(tmp_path / "labels")


def test_toml_with_paths_from_its_own_folder_and_flags_over_it(saved, tmp_path):
    text = 'name = "d"\nmodel = "out/modèle.onnx"\ntask = "YOLO11"\nscale = "1/4"\nmean = [0.1, 0.2, 0.3,]\npad = 1\n'
    name, model, found, _ = describe_version({"pad": 2, "task": None}, saved(text))
    assert (name, model, found.task) == ("d", tmp_path / "out/modèle.onnx", "yolov8")
    assert (found.scale, found.mean, found.pad) == (0.25, (0.1, 0.2, 0.3), 2)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('shapes = ["x:1"]', "did you mean 'shape'"),
        ('task = "centernet"', "choose one of"),
        ('mean = "0,485;0,456;0,406"', "decimal points"),
        ('samples = "data\\test"', "forward slashes"),
    ],
)
def test_toml_slips_are_named_with_the_file(tmp_path, line, complaint):
    (tmp_path / "m.toml").write_text(line)
    with pytest.raises(JetfleetError, match=f"m.toml.*{complaint}"):
        describe_version({}, tmp_path / "m.toml")


@pytest.mark.parametrize(
    "text",
    [
        NVINFER,
        NVINFER.replace("=", " = ").replace("120", "120;").replace("960", "960;"),
        NVINFER.replace("=", ": ").replace("\n", "\n  ").replace("  [", "").replace("[", "").replace("]", ":"),
    ],
    ids=["ini", "spaces_and_trailing_separators", "yaml"],
)
def test_deepstream(saved, text, tmp_path):
    model, found, ignored = from_nvinfer(saved(text))
    assert (model, found.labels) == (tmp_path / "modèle.onnx", tmp_path / "labels.txt")
    assert found.settings.model_dump(exclude_defaults=True) == {
        "precision": "fp16",
        "max_batch": 4,
        "task": "detectnet-v2",
        "size": (960, 544),
        "resize": "letterbox-corner",
        "pad": 0,
        "color": "bgr",
        "scale": 0.5,
        "mean": (50, 55, 60),
        "std": (1,),
        "classes": 3,
        "threshold": 0.4,
        "class_thresholds": {"id:2": 0.6},
        "overlap": 0.5,
        "max_per_class": 20,
    }
    assert ignored == ["gpu-id", "int8-calib-file", "gie-unique-id", "[class-attrs-2] eps"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("factor=0.5", "factor=0,5", r"in \[property\]: net-scale-factor cannot be '0,5'"),
        ("network-mode=2", "network-mode=16", "network-mode cannot be '16'"),
        ("onnx-file", "tlt-encoded-model", "as tlt-encoded-model.*TAO 5"),
        ("gpu-id=0", "mean-file=mean.ppm", "mean-file"),
        ("gpu-id=0", "parse-bbox-func-name=NvDsInferParseCustomSSD", "--task"),
        ("[property]", "[primary-gie]", "config-file"),
    ],
)
def test_deepstream_settings_that_would_be_misread_are_refused(tmp_path, old, new, complaint):
    (tmp_path / "pgie.txt").write_text(NVINFER.replace(old, new))
    with pytest.raises(JetfleetError, match=complaint):
        from_nvinfer(tmp_path / "pgie.txt")


@pytest.mark.parametrize(
    ("old", "new", "flags"),
    [
        ("gpu-id=0", "cluster-mode=0", {"overlap": 0.4}),
        ("gpu-id=0", "cluster-mode=1", {"overlap": 0.4}),
        ("gpu-id=0", "cluster-mode=3", {"overlap": 0.4}),
        ("gpu-id=0", "enable-dbscan=1", {"overlap": 0.4}),
        ("eps=0.7", "group-threshold=1", {"overlap": 0.4}),
        ("eps=0.7", "nms-iou-threshold=0.7", {"overlap": 0.4}),
        ("eps=0.7", "topk=1", {"max_per_class": 5}),
        ("gpu-id=0", "scaling-filter=0", {"resize": "stretch"}),
        ("gpu-id=0", "layer-device-precision=conv:fp32:gpu", {"precision": "fp32"}),
        ("gpu-id=0", "network-type=3", {"task": "raw"}),
        ("gpu-id=0", "network-type=1\nparse-classifier-func-name=ParsePlate", {"task": "raw"}),
        ("gpu-id=0", "input-tensor-from-meta=1", {"scale": 1, "mean": (0,), "color": "rgb", "resize": "stretch"}),
    ],
)
def test_a_deepstream_key_that_changes_answers_is_refused_until_a_flag_overrides_it(tmp_path, old, new, flags):
    (path := tmp_path / "pgie.txt").write_text(NVINFER.replace(old, new))
    with pytest.raises(JetfleetError, match=" and ".join(f"--{flag.replace('_', '-')}" for flag in flags)):
        from_nvinfer(path)
    assert dict(from_nvinfer(path, **flags)[1]).items() >= flags.items()


def test_deepstreams_offsets_do_not_outlive_their_scale_and_a_threshold_means_what_it_does_there(tmp_path):
    (path := tmp_path / "pgie.txt").write_text(NVINFER)
    with pytest.raises(JetfleetError, match="--mean"):
        from_nvinfer(path, scale="1/255")
    path.write_text(NVINFER.replace("gpu-id=0", "cluster-mode=4").replace("topk=20", "post-cluster-threshold=0.9"))
    assert (from_nvinfer(path)[1].threshold, from_nvinfer(path)[1].overlap) == (0.4, 1)
    path.write_text(NVINFER.replace("gpu-id=0", "network-type=1\nclassifier-threshold=0.5"))
    assert from_nvinfer(path)[1].activation == "none"


def test_deepstream_mode_1_is_int8_and_a_flag_overrides_it(tmp_path):
    (path := tmp_path / "pgie.txt").write_text(NVINFER.replace("network-mode=2", "network-mode=1\nnetwork-type=1"))
    found, overridden = from_nvinfer(path)[1], from_nvinfer(path, precision="fp16")[1]
    assert (found.precision, found.calibration_cache, found.task) == ("int8", tmp_path / "unused.txt", "classification")
    assert (overridden.precision, overridden.calibration_cache) == ("fp16", None)
