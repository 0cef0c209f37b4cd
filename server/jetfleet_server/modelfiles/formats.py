"""Telling ONNX from what people mistake for it, by content."""

import itertools
import re
import zipfile
import zlib
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.modelfiles.protobuf import BYTES, VARINT, Buffer, Cut, Field, Malformed, fields, mapped

HEAD_BYTES = 4096
MAX_GRAPH_BYTES = (2 << 30) - 1
MAX_TOP_FIELDS = 100_000
IR_VERSION, GRAPH, OPSETS = 1, 7, 8

Kind = tuple[str, str]  # what it is, and what to do

_TAO = "with TAO 5 or later, whose export writes ONNX: `tao model NETWORK export`."
_TORCH = "Load it in PyTorch, and export it with torch.onnx.export (Ultralytics: `yolo export format=onnx`)."
_AGAIN = "Download or copy it again."
ENGINE = (
    "a TensorRT engine",
    "It runs only where it was built. Push the ONNX that it came from. "
    f"tao-converter always writes an engine, so export a TAO checkpoint {_TAO}",
)
ETLT = ("an encrypted TAO .etlt model", f"It cannot be converted. Export the checkpoint that it came from {_TAO}")
MAGICS: tuple[tuple[bytes, Kind], ...] = (
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs\.github\.com",
        ("a Git LFS pointer", "Run `git lfs install && git lfs pull` to get the model that it stands for."),
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
        ("an HTML page", "Download the raw file, not the page that shows it or asks for a login."),
    ),
    (rb"[a-z]trt", ENGINE),
    (
        rb"\x89HDF\r\n\x1a\n",
        ("an HDF5 checkpoint from TAO or Keras", f"Convert a Keras model with tf2onnx. Export a TAO one {_TAO}"),
    ),
    (rb"\x80.\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", ("a PyTorch checkpoint", _TORCH)),
    (rb"\x80[\x02-\x05]", ("a Python pickle", "Export the model to ONNX from the library that saved it.")),
    (rb".{4}TFL3", ("a TensorFlow Lite model", "Convert it: `python -m tf2onnx.convert --tflite FILE --output OUT`.")),
    (rb".{4}ORTM", ("an ONNX Runtime .ort file", "Push the .onnx file that it was converted from.")),
    (rb"GGUF", ("a GGUF file for llama.cpp", "Export the original model to ONNX, with optimum for example.")),
    (
        rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar",
        ("an archive", "Unpack it, and push the ONNX in it."),
    ),
    (rb"\x93NUMPY|\x89PNG|\xff\xd8\xff", ("an array or a picture", "Push the model, and give this as --samples.")),
)


def require_onnx(path: Path, name: str | None = None) -> None:
    name = name or str(path)
    with mapped(path) as content:
        if not len(content):
            raise JetfleetError(f"{name} is empty.", _AGAIN)
        kind = _by_magic(path, content) or _by_length_prefix(content) or _by_fields(content, name)
    if kind:
        raise JetfleetError(f"{name} is {kind[0]}, not ONNX.", kind[1])


def _by_magic(path: Path, content: Buffer) -> Kind | None:
    head = content[:HEAD_BYTES]
    if head.startswith(b"PK\x03\x04"):
        return _zipped(path)
    return next((kind for magic, kind in MAGICS if re.match(magic, head, re.S)), None)


def _zipped(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return "a damaged zip archive or PyTorch checkpoint", f"{_AGAIN} Then unpack it, or export it to ONNX."
    if "data.pkl" in members:
        return f"a {'TorchScript model' if 'constants.pkl' in members else 'PyTorch checkpoint'}", _TORCH
    if "model.weights.h5" in members:
        return "a Keras model", 'Export it with model.export(path, format="onnx").'
    if members and all(name.endswith(".npy") for name in members):
        return "a NumPy .npz", "Push the model, and give this as --samples."
    return "a zip archive", "Unpack it, and push the ONNX in it."


def _by_length_prefix(content: Buffer) -> Kind | None:
    short, long = int.from_bytes(content[:4], "little"), int.from_bytes(content[:8], "little")
    if content[4:5] == b"{" and content[5 + short : 8 + short] == b"trt":
        return "an Ultralytics TensorRT engine", "It runs only where it was built. Run `yolo export format=onnx`."
    if content[8:9] == b"{" and long < min(len(content), 100_000_000):
        return "a safetensors file, which has weights and no graph", "Load it into its model, and export that to ONNX."
    if not any(content[:HEAD_BYTES]):
        return "a run of zeros, as an interrupted copy leaves", _AGAIN
    if short == 0 or (short < 256 and re.fullmatch(rb"[\w:/.-]+", content[4 : 4 + short])):
        return ETLT
    return None


def _by_fields(content: Buffer, name: str) -> Kind | None:
    """Say what is wrong, or None for whole ONNX.

    A cut file begins like a whole one, so every top-level field is walked.
    """
    seen: list[Field] = []
    fault: Malformed | None = None
    try:
        seen.extend(itertools.islice(fields(content, 0, len(content)), MAX_TOP_FIELDS))
    except Malformed as error:
        fault = error
    layout = [(field.number, field.kind) for field in seen]
    if layout[:2] == [(1, VARINT), (2, VARINT)] and layout[2:3] in ([], [(3, BYTES)], [(4, BYTES)]):
        return "a UFF model", f"Convert its TensorFlow source with tf2onnx, or export the TAO checkpoint {_TAO}"
    whole = not fault and {(IR_VERSION, VARINT), (GRAPH, BYTES), (OPSETS, BYTES)} <= set(layout)
    if not whole and not re.match(rb"\x08([\x01-\x20]([\x12\x1a\x22\x28\x32\x3a\x42]|$)|$)", content[:3]):
        return _other(content[:HEAD_BYTES], name, protobuf=not fault)
    if isinstance(fault, Cut):
        raise JetfleetError(f"{name} is cut short: it has {len(content):,} of at least {fault.needed:,} bytes.", _AGAIN)
    if fault:
        raise JetfleetError(f"{name} begins as ONNX, and is damaged further on.", f"{_AGAIN[:-1]}, as a binary file.")
    if not whole:
        raise JetfleetError(f"{name} is cut short: it ends before its graph or its opset.", _AGAIN)
    if len(content) > MAX_GRAPH_BYTES:
        raise JetfleetError(
            f"{name} is over 2 GiB, which no parser reads as one file.", "Export it with its weights as external data."
        )
    return None


def _other(head: bytes, name: str, protobuf: bool) -> Kind:
    if not re.search(rb"[\x00-\x08\x0e-\x1f]", head):
        return (
            f"text that begins {head[:40].decode(errors='replace').strip()!r}",
            "Push the binary .onnx file. Settings go with --config or --deepstream-config.",
        )
    if protobuf and head.startswith(b"\n"):
        return "a TensorFlow or Caffe model", "Convert it to ONNX; for TensorFlow, with tf2onnx."
    # A .tlt has no magic: ciphertext only fails to compress.
    if name.lower().endswith((".tlt", ".etlt")) or len(zlib.compress(head)) >= len(head) > 256:
        return "encrypted data, most likely a TAO .tlt checkpoint", f"Export it, giving its key, {_TAO}"
    return "of an unknown format", "Export the model to ONNX, and push that."
