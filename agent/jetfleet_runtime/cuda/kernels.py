"""Launch the kernels of kernels.cu. The driver compiles their PTX, so the device needs no compiler."""

import pkgutil
import struct
from ctypes import addressof, byref, c_uint64, c_void_p
from functools import lru_cache
from typing import Optional, Sequence, Tuple

from jetfleet_client.vision.geometry import COLORS, NV12, frame_size, place
from jetfleet_client.vision.settings import Table
from jetfleet_client.wire import Tensor
from jetfleet_runtime.backend import Picture
from jetfleet_runtime.cuda.base import Buffer, Cuda
from jetfleet_runtime.cuda.driver import driver

ADDRESSES, SETTINGS = struct.Struct("=4Q"), struct.Struct("=2d20i7f7if4x")  # together, the Job of kernels.cu
COUNT = struct.Struct("=i")
TYPES = ("float32", "float16", "uint8")
MAX_TABLE_VALUES = 1 << 24  # a float holds each row's number exactly, and an int each value's place
PREPARING_THREADS, PICKING_THREADS, PICKING_BLOCKS = 256, 64, 256


@lru_cache(maxsize=None)
def _functions() -> Tuple[c_void_p, c_void_p]:
    module, functions = c_void_p(), (c_void_p(), c_void_p())
    driver().call("cuModuleLoadData", byref(module), pkgutil.get_data("jetfleet_runtime.cuda", "kernels.ptx"))
    for function, name in zip(functions, (b"prepare_frame", b"pick_candidates")):
        driver().call("cuModuleGetFunction", byref(function), module, name)
    return functions


def table_size(table: Table, dtype: str, shape: Sequence[int]) -> Optional[Tuple[int, int]]:
    """Return the rows and columns of this output, or None if the kernel cannot read it as that table."""
    if len(shape) != 3 or min(shape) < 1 or dtype not in TYPES[:2] or shape[1] * shape[2] > MAX_TABLE_VALUES:
        return None
    rows, columns = (shape[2], shape[1]) if table.transposed else (shape[1], shape[2])
    return (rows, columns) if table.objectness <= table.first_score < table.end_score <= columns else None


def describe(
    picture: Picture, frame: Tensor, input_type: str, size: Optional[Tuple[int, int]] = None, output_type: str = ""
) -> bytes:
    """Pack all of a job but its addresses. With no `size` of a table, the second kernel does nothing."""
    settings, table, shape = picture.preprocessing, picture.table, picture.inputs[picture.input].shape
    at = place(frame_size(frame.shape, picture.color), settings)
    mean, std = ((list(values) * 3)[:3] for values in (settings.mean, settings.std))
    picking = (*size, *table[1:], TYPES.index(output_type)) if size and table else (0,) * 7
    return SETTINGS.pack(
        *(at.source[0] / at.width, at.source[1] / at.height),
        *(*at.source, *COLORS[picture.color], picture.color == NV12),
        *(at.left, at.top, at.width, at.height),
        *(settings.width, settings.height, shape[0], 1 if settings.color == "grey" else 3),
        *(settings.color == "bgr", settings.layout == "nhwc", TYPES.index(input_type)),
        *(settings.filter == "pillow", settings.pad, settings.scale, *mean, *std),
        *(*picking, picture.threshold),
    )


class Kernels:
    """The two kernels on one stream, with the device memory that is theirs alone."""

    def __init__(self, cuda: Cuda) -> None:
        self._prepare, self._pick = _functions()
        self._stream, self._job = c_void_p(cuda.stream), Buffer(cuda)
        self.frame, self.candidates = Buffer(cuda), Buffer(cuda)
        self.buffers = (self._job, self.frame, self.candidates)
        self._argument = c_uint64(self._job.reserve(ADDRESSES.size + SETTINGS.size))
        self._arguments = (c_void_p * 1)(addressof(self._argument))

    def send_job(self, described: bytes, model_input: int, output: int = 0, candidates: int = 0) -> None:
        self._job.upload(ADDRESSES.pack(self.frame.device.address, model_input, output, candidates) + described)

    def prepare_frame(self, picture: Picture) -> None:
        pixels = picture.preprocessing.width * picture.preprocessing.height
        self._launch(self._prepare, -(-pixels // PREPARING_THREADS), PREPARING_THREADS)

    def pick_candidates(self) -> None:
        self._launch(self._pick, PICKING_BLOCKS, PICKING_THREADS)

    def _launch(self, function: c_void_p, blocks: int, threads: int) -> None:
        driver().call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, self._stream, self._arguments, None)
