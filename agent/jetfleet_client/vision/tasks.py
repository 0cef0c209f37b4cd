"""The tasks, one row each: the decoder, which also recognises and compares outputs, and the default settings."""

from typing import Dict, List, NamedTuple, Optional

from jetfleet_client.vision import detectors, yolo
from jetfleet_client.vision.classifier import Classifier
from jetfleet_client.vision.decoder import Decoder, Found
from jetfleet_client.vision.detector import Detector
from jetfleet_client.vision.geometry import Placement, Size
from jetfleet_client.vision.settings import Arrays, Task
from jetfleet_client.vision.tables import Rows

RAW, CLASSIFICATION = "raw", "classification"
ANY_YOLO = "yolo"  # at a push, whichever of that family the outputs fit


class Defaults(NamedTuple):
    """The settings with which the task's own framework trains and predicts."""

    resize: str = "stretch"
    filter: str = "pillow"
    pad: int = 0
    imagenet: bool = False  # it normalises by ImageNet's mean and std
    side: int = 640  # the usual size, which is only ever suggested
    threshold: float = 0.25
    overlap: float = 0.45
    max_results: int = 300


class Row(NamedTuple):
    decoder: Optional[Decoder]
    defaults: Defaults
    family: Optional[str] = None
    aliases: Optional[str] = None  # a pattern for other names, without their hyphens


YOLO = Defaults(resize="letterbox", filter="opencv", pad=114)

TASKS: Dict[str, Row] = {
    RAW: Row(None, Defaults(threshold=0, max_results=5)),
    CLASSIFICATION: Row(
        Classifier(),
        Defaults(resize="crop", imagenet=True, side=224, threshold=0, max_results=5),
        aliases="classifier|classify",
    ),
    "yolov5": Row(Detector(yolo.read_centred, yolo.locate_v5, needs_nms=True), YOLO, ANY_YOLO, "yolov?[567]"),
    "yolov8": Row(
        Detector(yolo.read_centred, yolo.locate_v8, needs_nms=True), YOLO, ANY_YOLO, "yolov?(8|9|11|12)|yolov5u"
    ),
    "yolo-e2e": Row(Detector(yolo.read_end_to_end, ranked=True), YOLO, ANY_YOLO, "yolov?(10|26)|yoloendtoend"),
    "yolo-deepstream": Row(Detector(yolo.read_deepstream, yolo.locate_deepstream, needs_nms=True), YOLO, ANY_YOLO),
    "efficient-nms": Row(Detector(detectors.read_efficient_nms, ranked=True), YOLO, ANY_YOLO, "efficientnmstrt"),
    "detectnet-v2": Row(
        Detector(detectors.read_detectnet_v2, needs_nms=True), Defaults(threshold=0.2, overlap=0.3), aliases="detectnet"
    ),
    "detr": Row(Detector(detectors.read_detr, confirm=detectors.confirm_detr), Defaults(imagenet=True, threshold=0.7)),
}


def defaults_of(kind: str) -> Defaults:
    return YOLO if kind == ANY_YOLO else TASKS[kind].defaults


def finds_boxes(kind: str) -> bool:
    return kind == ANY_YOLO or (kind in TASKS and isinstance(TASKS[kind].decoder, Detector))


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
