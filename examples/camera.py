"""Run a model on a camera or a video, and go on through rollouts: camera.py MODEL [SOURCE].

For a model with one float input of 1x3xHxW, in RGB from 0 to 1. It needs OpenCV, and jetfleet_client.
"""

import sys
import time

import cv2

from jetfleet_client import Client, InferenceError


def main(model: str, source: str = "0") -> None:
    camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not camera.isOpened():
        sys.exit(f"Cannot open {source}. Give a camera's number, a video file or an RTSP address.")
    with Client() as client, client.session(model) as session:
        (image,) = session.inputs.values()
        while True:
            got, frame = camera.read()
            if not got:
                break
            # Straight into the memory that the engine reads.
            image[:] = cv2.dnn.blobFromImage(frame, 1 / 255, (image.shape[3], image.shape[2]), swapRB=True)
            try:
                result = session.run()
            except InferenceError as error:
                if not error.retryable:
                    raise
                time.sleep(1)  # it is being rebuilt, or restarted
                continue
            best = {name: int(output.argmax()) for name, output in result.items()}
            print(f"version {result.version}, {result.latency_ms:.1f} ms: {best}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
