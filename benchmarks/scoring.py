"""Memory and time of a push with a test set, by the set's size: `python -m benchmarks.scoring`."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import psutil

from tests.support import testsets
from tests.support.fleet import Fleet
from tests.support.frames import LABELS, spotter


def write_set(root, count):
    """Pictures of 640 x 640 with noise, so that each is about 100 kB, as photographs are."""
    random = np.random.default_rng(0)
    for path in (testsets.yolo(root, count) / "images").glob("*.png"):
        picture = cv2.imread(str(path)).repeat(10, 0).repeat(10, 1)
        cv2.imwrite(str(path.with_suffix(".jpg")), np.maximum(picture, random.integers(0, 20, (640, 640, 1), np.uint8)))
        path.unlink()
    return sum(path.stat().st_size for path in root.rglob("*.jpg"))


def main():
    with tempfile.TemporaryDirectory() as scratch, Fleet(folder := Path(scratch)) as fleet:
        (labels := folder / "labels.txt").write_text("\n".join(LABELS))
        server = psutil.Process(fleet.process.pid)
        for count in (500, 5000):
            size, peaks = write_set(root := folder / str(count), count), {"command": 0, "server": 0, "scoring": 0}
            flags = ["--name", f"m{count}", "--task", "yolov8", "--labels", labels, "--test-set", root]
            command = [sys.executable, "-m", "jetfleet_server", "model", "push", spotter(folder), *flags]
            started, push = (
                time.monotonic(),
                psutil.Popen(command, env=os.environ | fleet.env, stderr=subprocess.DEVNULL),
            )
            while push.poll() is None:
                with suppress(psutil.Error):
                    scoring = [("scoring", c) for c in server.children() if "intake.scoring" in " ".join(c.cmdline())]
                    for name, process in (("command", push), ("server", server), *scoring):
                        peaks[name] = max(peaks[name], process.memory_info().rss >> 20)
                time.sleep(0.02)
            assert push.returncode == 0
            print(f"{count} pictures, {size >> 20} MiB: {time.monotonic() - started:.0f} s; peaks in MiB: {peaks}")


if __name__ == "__main__":
    main()
