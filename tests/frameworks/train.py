"""Train a tiny YOLO on ./dataset, and leave best.pt and retrained.pt. It runs in the frameworks' environment."""

import shutil
from pathlib import Path

from ultralytics import YOLO

SETTINGS = {
    "data": "dataset/data.yaml",
    "imgsz": 64,
    "batch": 16,
    "nbs": 16,
    "workers": 0,
    "plots": False,
    "val": False,
}
PLAIN = {"mosaic": 0, "hsv_h": 0, "scale": 0, "translate": 0, "warmup_epochs": 0, "optimizer": "AdamW"}

for start, name, epochs, rate in (("yolo11n.yaml", "best.pt", 40, 0.003), ("best.pt", "retrained.pt", 2, 0.00001)):
    model = YOLO(start)
    model.train(epochs=epochs, lr0=rate, project=Path("runs").resolve(), **SETTINGS, **PLAIN)
    shutil.copy(model.trainer.last, name)
