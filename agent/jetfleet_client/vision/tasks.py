"""The tasks, one row each: the decoder, which also recognises and compares outputs, and the default settings."""

from functools import partial
from typing import Dict, List, NamedTuple, Optional, Tuple, Type

from jetfleet_client.vision import detectors, detr, yolo
from jetfleet_client.vision.classifier import Classifier
from jetfleet_client.vision.decoder import Decoder, Found
from jetfleet_client.vision.details import MaskDetector, OrientedDetector, PoseDetector
from jetfleet_client.vision.detector import Confirm, Detector, Read
from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.segmenter import Segmenter
from jetfleet_client.vision.settings import Arrays, Task
from jetfleet_client.vision.tables import Rows

RAW, CLASSIFICATION = "raw", "classification"


class Defaults(NamedTuple):
    """The settings with which the task's own framework trains and predicts."""

    resize: str = "stretch"
    filter: str = "pillow"
    truncate: bool = False
    pad: int = 0
    color: str = "rgb"
    scale: float = 1 / 255
    imagenet: bool = False  # it normalises by ImageNet's mean and std
    side: int = 640  # the usual size, which is only ever suggested
    threshold: float = 0.25
    overlap: float = 0.45
    max_results: int = 300


class Row(NamedTuple):
    decoder: Optional[Decoder]
    defaults: Defaults
    families: str = ""  # at a push, each of these words stands for whichever of its tasks the outputs fit
    aliases: Optional[str] = None  # a pattern for other names, without their hyphens
    background: Optional[int] = None  # the place of a class for nothing, which a list of labels may leave out


def _cells(kind: Type[Detector], tail: yolo.Tail, confirm: Confirm = yolo.confirm_decoded) -> Detector:
    return kind(yolo.read_centred, partial(yolo.locate_v8, tail=tail), confirm, needs_nms=True)


def _end_to_end(kind: Type[Detector], tail: yolo.Tail, confirm: Confirm = lambda readings: True) -> Detector:
    return kind(partial(yolo.read_end_to_end, tail=tail), confirm=confirm, ranked=True)


def _lists(read: Read, confirm: Confirm) -> Detector:
    return Detector(read, confirm=confirm, split=detectors.split_lists, ranked=True)


YOLO = Defaults(resize="letterbox", filter="opencv", pad=114)
YOLOX = YOLO._replace(resize="letterbox-corner", truncate=True, color="bgr", scale=1)
# These families choose their queries by score, so rounding reorders their rows.
SIGMOID_DETR = Detector(detr.read_sigmoid, confirm=detr.confirm_sigmoid, ranked=True, every_class=True)

TASKS: Dict[str, Row] = {
    RAW: Row(None, Defaults(threshold=0, max_results=5)),
    CLASSIFICATION: Row(
        Classifier(),
        Defaults(resize="crop", imagenet=True, side=224, threshold=0, max_results=5),
        aliases="classifier|classify",
    ),
    "semantic": Row(Segmenter(), Defaults(imagenet=True, side=512, threshold=0), aliases="semanticsegmentation"),
    "yolov8": Row(_cells(Detector, yolo.no_tail, yolo.confirm_v8), YOLO, "yolo", "yolov?(8|9|11|12)|yolov5u"),
    "yolov5": Row(
        Detector(yolo.read_centred, yolo.locate_v5, yolo.confirm_decoded, needs_nms=True), YOLO, "yolo", "yolov?[567]"
    ),
    "yolo-e2e": Row(_end_to_end(Detector, yolo.no_tail), YOLO, "yolo", "yolov?(10|26)|yoloendtoend"),
    "yolov7-e2e": Row(Detector(yolo.read_v7, split=yolo.split_v7, ranked=True), YOLO, "yolo"),
    "yolo-deepstream": Row(Detector(yolo.read_deepstream, yolo.locate_deepstream, needs_nms=True), YOLO, "yolo"),
    "efficient-nms": Row(Detector(detectors.read_efficient_nms, ranked=True), YOLO, "yolo", "efficientnmstrt"),
    "yolo-seg": Row(_cells(MaskDetector, yolo.mask_weights), YOLO, "yolo yolo-seg", "segment|yolov?(8|11|26)seg"),
    "yolo-seg-e2e": Row(_end_to_end(MaskDetector, yolo.mask_weights), YOLO, "yolo yolo-seg"),
    "yolov5-seg": Row(
        MaskDetector(yolo.read_centred, partial(yolo.locate_v5, tail=yolo.mask_weights), needs_nms=True),
        YOLO,
        "yolo yolo-seg",
    ),
    "yolo-pose": Row(
        _cells(PoseDetector, yolo.keypoint_values, yolo.confirm_pose),
        YOLO,
        "yolo yolo-pose",
        "pose|yolov?(8|11|26)pose",
    ),
    "yolo-pose-e2e": Row(_end_to_end(PoseDetector, yolo.keypoint_values, yolo.confirm_pose), YOLO, "yolo yolo-pose"),
    "yolo-obb": Row(
        _cells(OrientedDetector, yolo.angle, yolo.confirm_oriented), YOLO, "yolo yolo-obb", "obb|yolov?(8|11|26)obb"
    ),
    "yolo-obb-e2e": Row(_end_to_end(OrientedDetector, yolo.angle), YOLO, "yolo yolo-obb"),
    "yolox": Row(
        Detector(yolo.read_undecoded, yolo.locate_x, yolo.confirm_undecoded, needs_nms=True), YOLOX, "yolo yolox"
    ),
    "yolox-decoded": Row(
        Detector(yolo.read_centred, yolo.locate_x, yolo.confirm_decoded, needs_nms=True), YOLOX, "yolo yolox"
    ),
    "detectnet-v2": Row(
        Detector(detectors.read_detectnet_v2, needs_nms=True), Defaults(threshold=0.2, overlap=0.3), aliases="detectnet"
    ),
    "detr": Row(
        Detector(detr.read_softmax, confirm=detr.confirm_softmax), Defaults(imagenet=True, threshold=0.7), background=-1
    ),
    "rt-detr": Row(SIGMOID_DETR, Defaults(threshold=0.5), "rt-detr", "dfine|rtdetrv2"),
    "rt-detr-ultralytics": Row(Detector(detr.read_ultralytics, ranked=True), Defaults(filter="opencv"), "rt-detr"),
    "rf-detr": Row(SIGMOID_DETR, Defaults(filter="opencv", imagenet=True, threshold=0.5)),
    "tao-detr": Row(
        Detector(detr.read_background_first, confirm=detr.confirm_background_first, ranked=True),
        Defaults(imagenet=True, threshold=0.5),
        aliases="ddetr|dino",
        background=0,
    ),
    "boxes": Row(
        _lists(detectors.read_lists, detectors.confirm_lists),
        Defaults(threshold=0.5),
        "boxes rt-detr",
        "ssd|torchvision",
    ),
    "boxes-normalised": Row(
        _lists(detectors.read_normalised_lists, detectors.confirm_normalised_lists),
        Defaults(imagenet=True, threshold=0.5),
        "boxes",
    ),
    "boxes-tensorflow": Row(
        _lists(detectors.read_tensorflow_lists, detectors.is_tensorflows),
        Defaults(filter="opencv", threshold=0.5),
        "boxes",
    ),
}


def kinds_for(name: str) -> Tuple[str, ...]:
    """List the tasks that a name at a push can stand for. The first gives the settings to start from."""
    family = tuple(kind for kind, row in TASKS.items() if name in row.families.split() and kind != name)
    return (name, *family) if name in TASKS else family


def defaults_of(name: str) -> Defaults:
    return TASKS[kinds_for(name)[0]].defaults


def finds_boxes(name: str) -> bool:
    return any(isinstance(TASKS[kind].decoder, Detector) for kind in kinds_for(name))


def decoder_of(kind: str) -> Decoder:
    decoder = TASKS[kind].decoder
    assert decoder, "raw outputs are not decoded"
    return decoder


def decode_picture(task: Task, outputs: Arrays, placement: Placement, rows: Optional[Rows] = None) -> Found:
    """Decode the answer for one picture, which was repeated to fill the batch."""
    decoder = decoder_of(task.kind)
    return decoder.decode(task, decoder.items(task, outputs)[0]._replace(placement=placement, rows=rows))


def decode_batch(task: Task, outputs: Arrays, size: Optional[Size]) -> List[Found]:
    """Decode the answer for arrays, in the input's pixels."""
    decoder = decoder_of(task.kind)
    return [decoder.decode(task, item) for item in decoder.items(task, outputs, size)]
