"""The demo's model, labels and pictures: pretrained where they can be had, generated where not."""

import json
import logging
import shutil
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from jetfleet_server.demo.resnet import GraphWriter, pooled_classifier, resnet_classifier

WEIGHTS = ("timm/resnet18.a1_in1k", "model.safetensors")
CLASS_NAMES = ("microsoft/resnet-50", "config.json")
# Public-domain and CC0 photographs that come with scikit-image. The first is the one that a device is asked about.
PHOTOS = (
    "coffee.png",
    "chelsea.png",
    "rocket.jpg",
    "astronaut.png",
    "camera.png",
    "coins.png",
    "brick.png",
    "hubble_deep_field.jpg",
)
COLOURS = {"red": (220, 40, 30), "green": (40, 200, 60), "blue": (30, 60, 220)}


@dataclass(frozen=True)
class Example:
    title: str
    model: Path
    labels: Path
    samples: Path
    picture: Path


def pretrained(folder: Path) -> Example:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    photos = [str(files("skimage") / "data" / name) for name in PHOTOS]
    model = resnet_classifier(load_file(hf_hub_download(*WEIGHTS)))
    names = json.loads(Path(hf_hub_download(*CLASS_NAMES)).read_bytes())["id2label"]
    labels = [names[str(index)].split(",")[0] for index in range(len(names))]
    example = _laid_out(folder / "resnet18", "ResNet-18, trained on ImageNet", model, labels, PHOTOS[0])
    for photo in photos:
        shutil.copy(photo, example.samples)
    return example


def generated(folder: Path) -> Example:
    writer = GraphWriter({"fc.weight": np.eye(3, dtype=np.float32), "fc.bias": np.zeros(3, np.float32)})
    model = pooled_classifier(writer, "images", 32)
    example = _laid_out(folder / "colours", "a generated model that names colours", model, list(COLOURS), "red.png")
    for name, colour in COLOURS.items():
        Image.new("RGB", (64, 48), colour).save(example.samples / f"{name}.png")
    return example


def _laid_out(folder: Path, title: str, model: onnx.ModelProto, labels: list[str], picture: str) -> Example:
    example = Example(
        title, folder / "model.onnx", folder / "labels.txt", folder / "samples", folder / "samples" / picture
    )
    example.samples.mkdir(parents=True, exist_ok=True)
    onnx.save(model, example.model)
    example.labels.write_text("\n".join(labels) + "\n", encoding="utf-8")
    return example
