"""Files that people take for ONNX: their bytes, and what the refusal must say."""

import io
import pickle
import random
import struct
import zipfile

import onnx

from tests.support import models

NOISE = random.Random(0).randbytes(5000)
PLAN = b"ptrt" + bytes(4) + b"\xe8\0\0\0" + NOISE
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 19000000\n"


def _zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return buffer.getvalue()


WRONG_FILES = {
    "empty": (b"", "is empty"),
    "zeros": (bytes(9000), "interrupted copy"),
    "lfs": (LFS, "Git LFS pointer", "git lfs pull"),
    "html": (b"\r\n\n  <!DOCTYPE HTML><html>", "HTML page", "raw file"),
    "json": (b'{"error": "not found"}', "text that begins", "not found"),
    "plan": (PLAN, "TensorRT engine", "tao-converter"),
    "newer_plan": (b"f" + PLAN[1:], "TensorRT engine"),
    "ultralytics": (struct.pack("<I", 14) + b'{"stride": 32}' + PLAN, "Ultralytics TensorRT engine", "format=onnx"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + NOISE, "HDF5", "tao model NETWORK export"),
    "pytorch": (_zipped("best/data.pkl"), "PyTorch checkpoint", "torch.onnx.export"),
    "torchscript": (_zipped("m/data.pkl", "m/constants.pkl"), "TorchScript"),
    "zip": (_zipped("model.onnx"), "a zip archive", "Unpack"),
    "cut_zip": (_zipped("best/data.pkl")[:40], "damaged zip"),
    "legacy_pytorch": (bytes.fromhex("80028a0a6cfc9c46f9206aa85019") + NOISE, "PyTorch checkpoint"),
    "pickle": (pickle.dumps([1]), "Python pickle"),
    "tflite": (b"\x1c\0\0\0TFL3" + NOISE, "TensorFlow Lite", "tf2onnx"),
    "ort": (b"\x14\0\0\0ORTM" + NOISE, ".ort file"),
    "gguf": (b"GGUF\3\0\0\0" + NOISE, "GGUF"),
    "safetensors": (struct.pack("<Q", 2) + b"{}" + NOISE, "safetensors"),
    "etlt_with_uff": (b"\7\0\0\0input_1" + NOISE, ".etlt", "TAO 5"),
    "etlt_with_onnx": (bytes(4) + NOISE, ".etlt", "TAO 5"),
    "tlt": (NOISE, ".tlt", "TAO 5"),
    "uff": (b"\x08\x01\x10\x02\x1a\x03abc\x22\x01g", "UFF"),
    "tensorflow": (b"\n\x07\n\x05input", "TensorFlow or Caffe"),
}


def matmul_with_weights_in(folder, location):
    path = models.scaler(folder)
    model = onnx.load(path)
    weight = model.graph.initializer[0]
    (folder / "w.bin").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location, 0, len(weight.raw_data))
    weight.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path
