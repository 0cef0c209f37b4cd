"""Turning uploaded files into a model version. It runs in a child process, with limits on memory and time."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its maker
