"""Run a model on a camera or a video, and go on through rollouts: camera.py MODEL [SOURCE].

The model must have been pushed with a task. This needs OpenCV, and jetfleet_client.
"""

import sys
import time

import cv2

from jetfleet_client import Client, InferenceError


def main(model: str, source: str = "0") -> None:
    camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not camera.isOpened():
        sys.exit(f"Cannot open {source}. Give a camera's number, a video file or an RTSP address.")
    width, height = int(camera.get(cv2.CAP_PROP_FRAME_WIDTH)), int(camera.get(cv2.CAP_PROP_FRAME_HEIGHT))
    with Client() as client, client.frame_session(model, width, height) as session:
        while True:
            got, frame = camera.read(session.frame)  # straight into the memory that the GPU reads
            if not got:
                break
            try:
                # If the stream changes its size, OpenCV returns a new array and leaves the session's as it was.
                answer = session.predict() if frame is session.frame else client.predict(model, frame)
            except InferenceError as error:
                if not error.retryable:
                    raise
                time.sleep(1)  # it is being rebuilt, or restarted
                continue
            print(f"version {answer.version}, {answer.latency_ms:.1f} ms: {answer.to_dict()['predictions']}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
